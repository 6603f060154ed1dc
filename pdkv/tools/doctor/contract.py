"""What pdkv relies on in `llm_datadist`, as checks for that library or the simulator.

Each check is a function named for the behaviour that it shows. The tests run them on the simulator,
and the acceptance run on the real library, so the two are held to the same contract.
"""

from typing import Any, NamedTuple

import numpy as np

from pdkv.status import Status
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.library import InstanceProcess, expect, noise, sides
from pdkv.tools.doctor.subject import Subject
from pdkv.tools.rig.pattern import Bytes

_SHAPE = (4, 8, 4096)  # tensors, blocks, bytes in a block


class Step(NamedTuple):
    """What the library returned at one point of a check, and the answers that pdkv can accept."""

    what: str
    got: object
    allowed: tuple[object, ...]


class _Pair:
    """The two sides, with a random source cache and an empty destination, not yet linked."""

    def __init__(self, prompt: InstanceProcess, decode: InstanceProcess) -> None:
        self.prompt = prompt
        self.decode = decode
        self.steps: list[Step] = []
        self.address = prompt.free_address()
        # The code for a link to a port at which nothing listens.
        self.refused = Status.FAILED if decode.hixl() else Status.LINK_FAILED
        self.source = noise(1, *_SHAPE)
        self.expected = np.zeros(_SHAPE, np.uint8)
        self.expect("init with a listen port", prompt.begin(self.address.port))
        self.expect("init of the reader", decode.begin(None))
        prompt.register(0, self.source)
        decode.register(0, self.expected)

    def expect(self, what: str, got: object, *allowed: object) -> None:
        allowed = allowed or (Status.SUCCESS,)
        self.steps.append(Step(what, got, allowed))
        expect(what, got, allowed)

    def link(self, *allowed: Status, **terms: int) -> None:
        [status] = self.decode.link((self.prompt.cluster, self.address), **terms)
        self.expect("link_clusters", status, *allowed)

    def unlink(self) -> None:
        self.expect("a forced unlink", self.decode.unlink(self.prompt.cluster))

    def try_pull(self, src: list[int], dst: list[int], **keywords: Any) -> Status:
        return Status(self.decode.pull(self.prompt.cluster, src, dst, **keywords))

    def pull(self, src: list[int], dst: list[int], **keywords: Any) -> None:
        self.expect("pull_blocks", self.try_pull(src, dst, **keywords))
        self.expected[:, dst] = self.source[:, src]
        self.compare(0, self.expected)

    def compare(self, model: int, expected: Bytes) -> None:
        self.expect("counting wrong bytes", int((self.decode.contents(model) != expected).sum()), 0)


def scattered_blocks_arrive_and_nothing_else_changes(pair: _Pair) -> None:
    pair.link()
    pair.pull([7, 2, 3, 0], [1, 4, 5, 2])
    pair.pull([6], [0], label="a keyword that the library does not know")


def layer_ranges_select_single_tensors(pair: _Pair) -> None:
    pair.link()
    status = pair.try_pull(
        [5], [2], tensor_num_per_layer=1, src_layer_range=range(1, 4), dst_layer_range=range(3)
    )
    pair.expect("pull_blocks", status)
    pair.expected[:3, 2] = pair.source[1:, 5]
    pair.compare(0, pair.expected)


def the_model_id_names_the_source_cache(pair: _Pair) -> None:
    pair.source = noise(2, 4, 20, 4096)
    pair.prompt.register(1 << 20, pair.source)
    pair.link()
    pair.pull([19], [1], model=1 << 20)
    pair.expect("an unknown model id", pair.try_pull([0], [0], model=2), Status.KV_CACHE_NOT_EXIST)


def the_destination_alone_sets_the_size_of_a_block(pair: _Pair) -> None:
    there = noise(2, 4, 2, 5 * 4096)
    pair.prompt.register(1, there)
    pair.source = there.reshape(4, 10, 4096)
    pair.link()
    pair.pull([9, 3, 4, 5], [0, 2, 3, 4], model=1)


def the_last_run_from_a_ragged_source_is_cut_short(pair: _Pair) -> None:
    """A source is ragged if it is not a whole number of the reader's blocks.

    The library then shortens the last read of a call. So pdkv never registers a ragged source.
    """
    there = noise(2, 4, 1, 3 * 4096 + 1024)
    pair.prompt.register(1, there)
    pair.link()
    pair.expect("pull_blocks", pair.try_pull([2, 0], [5, 1], model=1))
    pair.expected[:, 5] = there[:, 0, 8192:12288]
    pair.expected[:, 1, :1024] = there[:, 0, :1024]
    pair.compare(0, pair.expected)


def registered_memory_takes_other_shapes_even_after_linking(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.decode.alias(1, 0, (32, 1024))
    pair.expect("pull_blocks into smaller blocks", pair.try_pull([21], [2], into=1))
    pair.expected[:, 0, 2048:3072] = pair.source[:, 5, 1024:2048]
    pair.compare(0, pair.expected)


def another_shape_adds_no_address(pair: _Pair) -> None:
    for model in range(1, 81):  # if each counted, 320 addresses would pass the limit of 240
        pair.decode.alias(model, 0, (16, 2048))
    pair.link()
    pair.expect("pull_blocks into the last view", pair.try_pull([3], [0], into=80))
    pair.expected[:, 0, :2048] = pair.source[:, 1, 2048:]
    pair.compare(0, pair.expected)


def a_codes_value_is_its_status(pair: _Pair) -> None:
    codes = pair.decode.status_codes()
    for name in ("SUCCESS", "FAILED", "PARAM_INVALID", "NOT_YET_LINK", "ALREADY_LINK", "TIMEOUT"):
        pair.expect(f"LLM_{name}.value", codes.get(f"LLM_{name}"), Status[name])


def a_refused_pull_writes_nothing_and_spares_the_link(pair: _Pair) -> None:
    pair.expect("a pull before linking", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()
    for src, dst in (([], []), ([0, 1], [0]), ([0], [8])):
        pair.expect(f"a pull of {src} into {dst}", pair.try_pull(src, dst), Status.PARAM_INVALID)
    pair.pull([3], [3])


def a_link_is_made_again_only_after_a_forced_unlink(pair: _Pair) -> None:
    pair.link()
    pair.link(Status.ALREADY_LINK)
    for _ in range(2):
        pair.unlink()
    pair.expect("a pull after it", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()  # although the prompt side still has its end of the old link
    pair.pull([1], [2])
    pair.expect("unlinking by id alone", pair.prompt.unlink(pair.decode.cluster))


def a_failed_link_leaves_the_rest_of_its_batch(pair: _Pair) -> None:
    nobody = 1, pair.prompt.free_address()
    statuses = pair.decode.link(nobody, (pair.prompt.cluster, pair.address))
    pair.expect("link_clusters", statuses, [pair.refused, Status.SUCCESS])
    pair.pull([1], [2])


def a_restarted_side_can_be_linked_again(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.finalize()
    pair.expect("init after finalize", pair.prompt.begin(pair.address.port))
    pair.source = noise(2, *_SHAPE)
    pair.prompt.register(0, pair.source)
    # We still have our end of the old link. On the default backend the peer is asked anyway: it
    # makes a new end, and times out waiting for ours.
    pair.link(Status.ALREADY_LINK, Status.TIMEOUT, wait_ms=1000)
    pair.unlink()
    pair.link()
    pair.pull([1], [2])


def a_killed_peer_does_not_hang_the_reader(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.kill()
    pair.try_pull([2], [2])  # any status will do: pdkv counts nothing that is not confirmed
    pair.unlink()
    pair.link(pair.refused)
    pair.decode.finalize()


def a_listen_port_in_use_fails_init(pair: _Pair) -> None:
    pair.decode.finalize()
    pair.expect("init", pair.decode.begin(pair.address.port), Status.FAILED)


CHECKS = {
    check.__name__: check
    for check in (
        scattered_blocks_arrive_and_nothing_else_changes,
        layer_ranges_select_single_tensors,
        the_model_id_names_the_source_cache,
        the_destination_alone_sets_the_size_of_a_block,
        the_last_run_from_a_ragged_source_is_cut_short,
        registered_memory_takes_other_shapes_even_after_linking,
        another_shape_adds_no_address,
        a_codes_value_is_its_status,
        a_refused_pull_writes_nothing_and_spares_the_link,
        a_link_is_made_again_only_after_a_forced_unlink,
        a_failed_link_leaves_the_rest_of_its_batch,
        a_restarted_side_can_be_linked_again,
        a_listen_port_in_use_fails_init,
        a_killed_peer_does_not_hang_the_reader,
    )
}


def check_on(name: str, prompt: InstanceProcess, decode: InstanceProcess) -> list[Step]:
    """Run one check. Raises PdkvError at the first answer that pdkv cannot accept."""
    pair = _Pair(prompt, decode)
    CHECKS[name](pair)
    return pair.steps


def run_check(name: str, subject: Subject) -> list[Step]:
    """One check, in two fresh processes."""
    with sides(subject) as (prompt, decode):
        return check_on(name, prompt, decode)


def answer(name: str, subject: Subject) -> Answer:
    if subject.two_hosts and CHECKS[name] is a_listen_port_in_use_fails_init:
        return Answer("skip", "it needs both sides on one host", {})
    run_check(name, subject)
    return Answer("ok", "holds", {})
