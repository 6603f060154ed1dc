"""A prefill or decode server: SGLang's own scheduler on each rank, in its own event loop.

Only the models are missing. A prefill writes what `contents.py` says into the pools. A decode
server leaves a request that has arrived in its waiting queue, so that a test can look at it.
"""

import os
import random
import shlex
import time
from array import array
from types import SimpleNamespace
from unittest import mock

import torch
import zmq
from sglang.srt import runtime_context
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.scheduler import GenerationBatchResult, Scheduler
from sglang.srt.mem_cache import allocation, kv_cache_configurator
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.utils.network import get_free_port_below_ephemeral

from tests.engines import eventually
from tests.integrations.sglang.npu import contents, processes
from tests.integrations.sglang.npu.processes import Ended, Process, World

load_plugins()

# Triton cannot run here, so SGLang's own versions in torch do these.
allocation.support_triton = lambda backend: False
allocation.get_last_loc_triton_safe = allocation.get_last_loc_torch
# A watchdog would outlive its server and end this process, and the load's figures would stay behind
# in shared memory. A collection of garbage on every rank would take most of a test's time.
scheduler_module.create_scheduler_watchdog = lambda *args, **kwargs: None
scheduler_module.create_load_snapshot_writer = lambda *args, **kwargs: None
kv_cache_configurator.gc = SimpleNamespace(collect=lambda: 0)

# A server's own options may replace these,
DEFAULTS = (
    "--max-total-tokens 2048 --context-length 1024 --max-running-requests 64 "
    "--max-mamba-cache-size 32 --swa-full-tokens-ratio 0.5 --mem-fraction-static 0.8"
)
# but not these.
FIXED = (
    "--device npu --host 127.0.0.1 --disaggregation-transfer-backend pdkv --log-level error "
    "--skip-tokenizer-init --grammar-backend none --num-reserved-decode-tokens 16 "
    "--disaggregation-decode-retraction-backup cpu_tensor"
)
UNWRITTEN = {"prefill": 0xA5, "decode": 0x5A}


def first_token_of(prompt):
    return 2 + sum(prompt) % 1000


class Modelless(Scheduler):
    pause = 1.0  # seconds after a round

    def init_all_attention_backends(self):
        for runner in contents.runners(self).values():
            runner.attn_backend = SimpleNamespace()
            runner.prefill_cuda_graph_runner = None

    def _nothing(self):
        pass

    init_all_cuda_graphs = maybe_init_hccl_dp_prewarm = init_soft_watchdog = _nothing

    def init_gc_controller(self):
        """SGLang's would count and freeze the whole process's objects, once for every rank."""
        self.gc_controller = mock.Mock(**{"full_gc_vote_callbacks.return_value": {}})

    def increment_scheduler_iterations(self):
        """Every event loop calls this once in a round.

        A round of many ranks is costly, so they slow down while they have nothing to compute.
        """
        ranks = processes.current.process.world.everyone.size()
        self.pause = min(2 * self.pause, 0.004 + 0.001 * ranks**2)
        with processes.waiting():
            time.sleep(self.pause)

    def init_ipc_channels(self, port_args):
        super().init_ipc_channels(port_args)
        processes.current.process.socket = self.recv_from_tokenizer

    def _get_new_prebuilt_batch(self, *args, **kwargs):
        return None

    def compute(self, batch, pp_proxy_tensors=None, **_):
        """Stands in for the forward pass of the target and its draft."""
        self.pause = 0.002
        for req in batch.reqs:
            for kept in contents.kept_of(self, req, req.extend_end):
                kept.write(req.origin_input_ids, req.prefix_len)
        if batch.reqs:  # A model's all-reduce keeps any rank from finishing before the others.
            torch.distributed.barrier(self.attn_tp_cpu_group)
        if not self.pp_group.is_last_rank:
            hidden = PPProxyTensors({"hidden_states": torch.zeros(batch.extend_num_tokens, 1)})
            return GenerationBatchResult(pp_hidden_states_proxy_tensors=hidden)
        tokens = torch.tensor([first_token_of(req.origin_input_ids) for req in batch.reqs]).long()
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=tokens,
            next_draft_input=self._draft_input(batch, tokens),
            new_seq_lens=batch.seq_lens,
        )

    def _draft_input(self, batch, tokens):
        if self.spec_algorithm.is_none():
            return None
        if not self.spec_algorithm.is_eagle():
            return make_draft_input_v2(bonus_tokens=tokens, new_seq_lens=batch.seq_lens)
        hidden = self.disagg_metadata_buffers.output_hidden_states
        return EagleDraftInput(
            topk_p=torch.ones(len(tokens), 1),
            topk_index=tokens.unsqueeze(1),
            hidden_states=hidden.new_ones(len(tokens), hidden.shape[1]),
            bonus_tokens=tokens,
        )


class Rank(Process):
    def __init__(self, world, number, variables, engine):
        super().__init__(world, number, variables)
        self.engine = engine  # among its server's data-parallel engines
        self.scheduler = None
        self.socket = None  # on which it gets requests, if it is its engine's first

    @property
    def mode(self):
        with self.visit():
            return self.scheduler.disaggregation_mode.value

    @property
    def manager(self):
        scheduler = self.scheduler
        queues = (scheduler.disagg_prefill_bootstrap_queue, scheduler.disagg_decode_prealloc_queue)
        return next(queue for queue in queues if queue is not None).kv_manager


class Server:
    """`command` is a server's variables and options, as in a shell. $MODEL is the checkpoint."""

    def __init__(self, mode, model, command, port=None):
        self.mode = mode
        self.port = port or get_free_port_below_ephemeral()
        self.ranks = []
        self._loops = []
        self._zmq = zmq.Context()
        self._outputs = self._bind(zmq.PULL, "out")
        words = shlex.split(command.replace("$MODEL", str(model)))
        count = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
        self._variables = dict(word.split("=", 1) for word in words[:count])
        self._options = [
            *DEFAULTS.split(),
            *words[count:],
            *FIXED.split(),
            *("--model-path", str(model), "--disaggregation-mode", mode),
            *("--disaggregation-bootstrap-port", str(self.port)),
        ]

    def __enter__(self):
        try:
            self._launch()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _launch(self):
        launcher = Process(World(1), 0, self._variables)
        try:
            self.args, sizes = launcher.submit(self._resolve).result()
        finally:
            launcher.close()
        self.engines = sizes.num_dp_ranks
        self._replicas = sizes.dp_size
        self._inputs = [self._bind(zmq.PUSH, engine) for engine in range(self.engines)]
        for replica in range(sizes.dp_size):
            world = World(sizes.tp_size * sizes.pp_size)
            for number in world.everyone.ranks:
                engine = replica + number % sizes.tp_size * sizes.attn_dp_size // sizes.tp_size
                self.ranks.append(Rank(world, number, self._variables, engine))
        self.on_each_rank(self._start)

    def _resolve(self):
        args = prepare_server_args(self._options)
        context = runtime_context.create_context(args, role="tokenizer")
        with runtime_context.use_context(context):
            args.check_server_args()
        return args, context.parallel

    def _start(self, rank):
        dp_rank = rank.engine if self.engines > 1 else None
        place = runtime_context.SpawnRanks(world_rank=rank.rank, dp_rank=dp_rank, gpu_id=0)
        context = runtime_context.create_context(self.args, role="scheduler", ranks=place)
        runtime_context._CONTEXT, runtime_context._PARALLEL = context, context.parallel
        ports = PortArgs(
            tokenizer_ipc_name=self._address("out"),
            detokenizer_ipc_name=self._address("out"),
            scheduler_input_ipc_name=self._address(rank.engine),
            metrics_ipc_name=self._address("metrics"),
            nccl_port=0,
            tokenizer_worker_ipc_name=None,
            decoupled_spec_ipc_config=None,
        )
        scheduler = rank.scheduler = Modelless(self.args, ports)
        scheduler.model_worker.forward_batch_generation = scheduler.compute
        scheduler.tp_worker.ensure_decode_cuda_graphs = lambda sizes: None
        rank.free_rows = scheduler.req_to_token_pool.available_size()
        for memory in contents.memory_of(scheduler).values():
            memory.fill_(UNWRITTEN[self.mode])
        # So that no two servers, engines or stages give a request the same pages or row
        _shuffle_free_lists(scheduler, f"{self.mode} {rank.engine} {context.parallel.pp_rank}")

    def _address(self, name):
        return f"ipc://@pdkv-{os.getpid()}-{id(self)}-{name}"

    def _bind(self, kind, name):
        bound = self._zmq.socket(kind)
        bound.bind(self._address(name))
        return bound

    def on_each_rank(self, function):
        """Only before `run`."""
        return _results([rank.submit(function, rank) for rank in self.ranks])

    def run(self):
        if not self._loops:  # it may be in several pairs
            self._loops = [rank.submit(rank.scheduler.run_event_loop) for rank in self.ranks]

    def check(self):
        """Raise what any rank has died of."""
        if any(loop.done() for loop in self._loops):
            _results(self._loops)

    def submit(self, engine, rid, prompt, room, port):
        """What the tokenizer sends to a scheduler, for a request from the router."""
        sampling = SamplingParams(max_new_tokens=8, temperature=0)
        sampling.normalize(None)
        request = io_struct.TokenizedGenerateReqInput(
            rid=rid,
            input_text=None,
            input_ids=array("q", prompt),
            input_embeds=None,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=False,
            bootstrap_host="127.0.0.1",
            bootstrap_port=port,
            bootstrap_room=room,
        )
        request.wrap_pickle_fields()
        io_struct.sock_send(self._inputs[engine], request)

    def abort_all(self):
        for each in self._inputs:
            io_struct.sock_send(each, io_struct.AbortReq(rid="", abort_all=True))

    def control(self, request):
        """Give each engine's answer. Those that share their experts pass the request on."""
        for each in self._inputs[: self._replicas]:
            io_struct.sock_send(each, request)
        kind = type(request).__name__.replace("Input", "Output")
        answers = []
        deadline = time.monotonic() + processes.PATIENCE
        while len(answers) < self.engines:
            self.check()
            assert time.monotonic() < deadline
            if self._outputs.poll(20):
                output = io_struct.sock_recv(self._outputs)
                if type(output).__name__ == kind:
                    answers.append(output)
        return answers

    def switch(self, mode):
        """Ask for a role until the server is idle, and wait until every rank has it."""
        request = io_struct.PdRoleSwitchReqInput(new_role=mode, decode_cuda_graph_memory_gb=0.0)

        def refusals():
            return {each.message for each in self.control(request) if not each.success}

        while refused := refusals():
            assert all("not idle" in each for each in refused), refused
        self.mode = mode
        eventually(lambda: all(rank.mode == mode for rank in self.ranks), processes.PATIENCE)

    def endings(self):
        """How requests have ended since the last call, by their ids."""
        found = {}
        while self._outputs.poll(0):
            output = io_struct.sock_recv(self._outputs)
            if isinstance(output, io_struct.BatchTokenIDOutput):
                found |= zip(output.rids, output.finished_reasons, strict=True)
        return found

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.world.end()
        for rank in self.ranks:
            rank.close()
        for rank in self.ranks:
            if rank.scheduler:
                rank.manager.close()
            if rank.socket:
                rank.socket.context.destroy(linger=0)
        self._zmq.destroy(linger=0)


def _results(futures):
    """If several ranks fail, this raises the cause, and not that others were ended by it."""
    for future in futures:
        if future.exception() and not isinstance(future.exception(), Ended):
            raise future.exception()
    return [future.result() for future in futures]


def _shuffle_free_lists(scheduler, seed):
    chance = random.Random(seed)
    chance.shuffle(scheduler.req_to_token_pool.free_slots)
    allocator = scheduler.token_to_kv_pool_allocator
    for each in (allocator, *vars(allocator).values()):
        if isinstance(getattr(each, "__dict__", {}).get("free_pages"), torch.Tensor):
            order = chance.sample(range(len(each.free_pages)), len(each.free_pages))
            each.free_pages = each.free_pages[order]
