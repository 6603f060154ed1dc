"""Plays the router for two servers, and judges what arrives on each decode rank."""

import itertools
import random
import time

import torch
from sglang.srt.managers.scheduler import CheckPhase

from tests.integrations.sglang.npu import contents, processes
from tests.integrations.sglang.npu.models import VOCABULARY
from tests.integrations.sglang.npu.server import first_token_of

rooms = itertools.count(1)


class RequestFailedError(Exception):
    pass


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCABULARY), k=length)


class Pair:
    def __init__(self, prefill, decode):
        self.prefill = prefill
        self.decode = decode
        self.compared = set()  # the names of all the parts that were
        self._prefill_has_draft = any(
            len(contents.runners(rank.scheduler)) > 1 for rank in prefill.ranks
        )
        prefill.run()
        decode.run()

    def move(self, *prompts, meanwhile=lambda: None):
        """Send the prompts at once, each to a decode engine of its own, and check what arrives."""
        ranks = [rank for rank in self.decode.ranks if rank.engine < len(prompts)]
        with processes.turn:
            before = [_snapshot(rank.scheduler) for rank in ranks]
        rids = set()
        for engine, prompt in enumerate(prompts):
            room = next(rooms)
            request = (f"request-{room}", prompt, room, self.prefill.port)
            rids.add(request[0])
            # The last engine comes first, since the others are reached through the first.
            self.prefill.submit(-(engine + 1) % self.prefill.engines, *request)
            self.decode.submit(engine, *request)
        meanwhile()

        def have_arrived():
            rids.difference_update(self.prefill.endings())
            for ending in self.decode.endings().values():
                raise RequestFailedError(ending["message"])
            return not rids and all(len(rank.scheduler.waiting_queue) for rank in ranks)

        self._wait_until(have_arrived)
        try:
            for rank, snapshot in zip(ranks, before, strict=True):
                with rank.visit():
                    self._check(rank, prompts[rank.engine], snapshot)
        finally:
            self.decode.abort_all()
        self.settle()

    def swap(self):
        """Each server takes the other's role."""
        self.prefill.switch("decode")
        self.decode.switch("prefill")
        self.prefill, self.decode = self.decode, self.prefill

    def settle(self):
        """Wait until both servers hold nothing, and then have SGLang count its free pages."""
        ranks = self.prefill.ranks + self.decode.ranks
        self._wait_until(lambda: not any(map(_held_by, ranks)))
        for rank in ranks:
            with rank.visit():
                rank.scheduler.invariant_checker.run(CheckPhase.IDLE)

    def _check(self, rank, prompt, before):
        scheduler = rank.scheduler
        where = f"decode rank {self.decode.ranks.index(rank)}, for {len(prompt)} tokens,"
        (req,) = scheduler.waiting_queue
        assert list(req.output_ids) == [first_token_of(prompt)], f"{where} has another first token"
        after = _snapshot(scheduler)
        all_kept = list(contents.kept_of(scheduler, req, len(prompt)))
        for kept in all_kept:
            if kept.tokens:
                expected = kept.values(prompt, kept.tokens).flatten()
                if kept.name.startswith("draft") and not self._prefill_has_draft:
                    expected.zero_()
                assert torch.equal(kept.read(), expected), f"{where} has a wrong {kept.name}"
                self.compared.add(kept.name)
            storage = kept.tensor.untyped_storage().data_ptr()
            if storage in before and kept.reach:
                start = kept.tensor.data_ptr() - storage
                for memory in (before[storage], after[storage]):
                    rows = memory[start : start + kept.tensor.nbytes].view(kept.rows.shape)
                    rows[kept.places(kept.reach)] = 0
        for storage, memory in before.items():
            assert torch.equal(memory, after[storage]), f"{where} wrote outside the request"

        # So that nothing that SGLang wants moved escapes the comparison
        args = rank.manager.kv_args
        addresses = itertools.chain(args.kv_data_ptrs, *args.state_data_ptrs)
        sizes = itertools.chain(args.kv_data_lens, *args.state_data_lens)
        listed = {address for address, size in zip(addresses, sizes, strict=True) if size}
        assert listed == {kept.tensor.data_ptr() for kept in all_kept}

    def _wait_until(self, condition):
        deadline = time.monotonic() + processes.PATIENCE
        while True:
            self.prefill.check()
            self.decode.check()
            with processes.turn:
                if condition():
                    return
                assert time.monotonic() < deadline, [
                    _held_by(rank) for rank in self.prefill.ranks + self.decode.ranks
                ]
            time.sleep(0.02)


def _snapshot(scheduler):
    return {address: memory.clone() for address, memory in contents.memory_of(scheduler).items()}


def _held_by(rank):
    """What a rank has not given back."""
    scheduler = rank.scheduler
    stats = rank.manager.agent.stats() if rank.manager.agent else {}
    metadata = scheduler.req_to_metadata_buffer_idx_allocator
    counts = {
        "offers": stats.get("offers_open"),
        "pulls": stats.get("pulls_running"),
        "rows": rank.free_rows - scheduler.req_to_token_pool.available_size(),
        "first tokens": metadata.size - metadata.available_size(),
        "waiting": len(scheduler.waiting_queue),
    }
    return {name: count for name, count in counts.items() if count}
