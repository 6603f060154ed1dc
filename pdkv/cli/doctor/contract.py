"""What pdkv relies on in `llm_datadist`, as checks for that library or the simulator."""

from typing import Any

import numpy as np

from pdkv.cli.doctor.library import HOST, Bytes, Side, Subject, expect, sides
from pdkv.control.ports import free_ports
from pdkv.status import Status

_SHAPE = (4, 8, 4096)  # tensors, blocks, bytes in a block


class _Pair:
    """The two sides, with a random source cache and an empty destination, not yet linked."""

    def __init__(self, prompt: Side, decode: Side) -> None:
        self.prompt, self.decode = prompt, decode
        self.port = next(free_ports(HOST, None))
        self.source, self.expected = _noise(_SHAPE), np.zeros(_SHAPE, np.uint8)
        expect("init with a listen port", prompt.begin(self.port))
        expect("init without one", decode.begin(None))
        prompt.register(0, self.source)
        decode.register(0, self.expected)

    def link(self, want: Status = Status.SUCCESS) -> None:
        expect("link_clusters", self.decode.link((self.prompt.cluster, self.port)), [want])

    def try_pull(self, src: list[int], dst: list[int], **keywords: Any) -> Status:
        return Status(self.decode.pull(self.prompt.cluster, src, dst, **keywords))

    def pull(self, src: list[int], dst: list[int], **keywords: Any) -> None:
        expect("pull_blocks", self.try_pull(src, dst, **keywords))
        self.expected[:, dst] = self.source[:, src]
        self.compare(0, self.expected)

    def compare(self, model: int, expected: Bytes) -> None:
        expect("counting wrong bytes", int((self.decode.contents(model) != expected).sum()), 0)


def _noise(shape: tuple[int, ...]) -> Bytes:
    return np.random.default_rng().integers(1, 256, shape, np.uint8)


def scattered_blocks_arrive_and_nothing_else_changes(pair: _Pair) -> None:
    pair.link()
    pair.pull([7, 2, 3, 0], [1, 4, 5, 2])
    pair.pull([6], [0], label="a keyword that the library does not know")


def layer_ranges_select_single_tensors(pair: _Pair) -> None:
    pair.link()
    layers = {"src_layer_range": range(1, 4), "dst_layer_range": range(3)}
    status = pair.try_pull([5], [2], tensor_num_per_layer=1, **layers)
    expect("pull_blocks", status)
    pair.expected[:3, 2] = pair.source[1:, 5]
    pair.compare(0, pair.expected)


def the_model_id_names_the_source_cache(pair: _Pair) -> None:
    pair.source = _noise((4, 20, 4096))
    pair.prompt.register(1 << 20, pair.source)
    pair.link()
    pair.pull([19], [1], model=1 << 20)
    expect("an unknown model id", pair.try_pull([0], [0], model=2), Status.KV_CACHE_NOT_EXIST)


def pull_cache_reads_part_of_a_slot_of_another_size(pair: _Pair) -> None:
    there, here = _noise((1, 4, 8192)), np.zeros((1, 3, 12288), np.uint8)
    cache_id = pair.prompt.register(1, there, blocks=False)
    pair.decode.register(1, here, blocks=False)
    pair.link()
    status = pair.decode.pull_slot(pair.prompt.cluster, cache_id, 3, 1, 1, 5000)
    expect("pull_cache", status)
    here[0, 1, :5000] = there[0, 3, :5000]
    pair.compare(1, here)


def a_refused_pull_writes_nothing_and_spares_the_link(pair: _Pair) -> None:
    expect("a pull before linking", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()
    for src, dst in (([], []), ([0, 1], [0]), ([0], [8])):
        expect(f"a pull of {src} into {dst}", pair.try_pull(src, dst), Status.PARAM_INVALID)
    pair.pull([3], [3])


def a_link_is_made_again_only_after_a_forced_unlink(pair: _Pair) -> None:
    pair.link()
    pair.link(Status.ALREADY_LINK)
    for _ in range(2):
        expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster))
    expect("a pull after it", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()  # over the half that the prompt side still has
    pair.pull([1], [2])
    expect("unlinking by id alone", pair.prompt.unlink(pair.decode.cluster))


def a_failed_link_leaves_the_rest_of_its_batch(pair: _Pair) -> None:
    nobody = 1, next(free_ports(HOST, None))
    statuses = pair.decode.link(nobody, (pair.prompt.cluster, pair.port))
    expect("link_clusters", statuses, [Status.LINK_FAILED, Status.SUCCESS])
    pair.pull([1], [2])


def a_restarted_side_can_be_linked_again(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.finalize()
    expect("init after finalize", pair.prompt.begin(pair.port))
    pair.source = _noise(_SHAPE)
    pair.prompt.register(0, pair.source)
    pair.link(Status.ALREADY_LINK)
    expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster))
    pair.link()
    pair.pull([1], [2])


def a_killed_peer_does_not_hang_the_reader(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.kill()
    pair.try_pull([2], [2])  # any status will do: pdkv counts nothing that is not confirmed
    expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster))
    pair.link(Status.LINK_FAILED)
    pair.decode.finalize()


def a_listen_port_in_use_fails_init(pair: _Pair) -> None:
    pair.decode.finalize()
    expect("init", pair.decode.begin(pair.port), Status.FAILED)


CHECKS = {
    check.__name__: check
    for check in (
        scattered_blocks_arrive_and_nothing_else_changes,
        layer_ranges_select_single_tensors,
        the_model_id_names_the_source_cache,
        pull_cache_reads_part_of_a_slot_of_another_size,
        a_refused_pull_writes_nothing_and_spares_the_link,
        a_link_is_made_again_only_after_a_forced_unlink,
        a_failed_link_leaves_the_rest_of_its_batch,
        a_restarted_side_can_be_linked_again,
        a_killed_peer_does_not_hang_the_reader,
        a_listen_port_in_use_fails_init,
    )
}


def run_check(name: str, subject: Subject) -> None:
    """Raises PdkvError if the library does anything other than what the check expects."""
    with sides(subject) as pair:
        CHECKS[name](_Pair(*pair))
