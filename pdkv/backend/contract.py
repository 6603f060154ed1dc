"""What pdkv relies on in `llm_datadist`, as checks that run against that library or the simulator.

Each check gets a fresh prompt process and decode process, since the library allows one instance
in a process. They talk over loopback.
"""

import importlib
import multiprocessing
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdkv.backend.datadist import outcome_of
from pdkv.backend.library import options_for, select_device
from pdkv.cache.memory import allocate_bytes, memory_of, torch_for
from pdkv.control.ports import free_ports
from pdkv.status import Status

_HOST = "127.0.0.1"
_TIMEOUT_MS = 5000
_PATIENCE = 120.0  # seconds for one step, which may include importing torch-npu
_SHAPE = (4, 8, 4096)  # tensors, blocks, bytes in a block

Bytes = NDArray[np.uint8]
Options = Mapping[str, Any] | None  # as in the setting backend_options


class Verdict(NamedTuple):
    name: str
    passed: bool
    detail: str  # why it failed


class Breach(Exception):
    """The library did something other than what the check expects."""


class Engine:
    """One instance of the library, in a process of its own. Caches are known by model id."""

    def start(
        self, module: str, device: str, cluster: int, port: int | None, given: Options, wait_ms: int
    ) -> Status:
        self._library = library = importlib.import_module(module)
        self._device, self._cluster = device, cluster
        self._caches: dict[int, tuple[Any, list[Any]]] = {}
        role = library.LLMRole.PROMPT if port else library.LLMRole.DECODER
        given = given or {}
        if not port and given.keys() & {"transfer_backend", "llm.TransferBackend"}:
            port = next(free_ports(_HOST, None))  # that backend listens at both ends
        options = options_for(
            library,
            given,
            device_id=select_device(device),
            listen=f"{_HOST}:{port}" if port else None,
            timeout_ms=wait_ms,
            link_keys=(),
        )
        self._datadist = library.LLMDataDist(role, cluster)
        return self._status(self._datadist.init, options)

    def finalize(self) -> None:
        self._datadist.finalize()

    def register(self, model: int, contents: Bytes, blocks: bool = True) -> int:
        library, on_npu = self._library, self._device != "cpu"
        tensors = []
        for content in contents.reshape(len(contents), -1):
            tensors.append(allocate_bytes(content.size, self._device if on_npu else None))
            tensors[-1][:] = torch_for(self._device).from_numpy(content) if on_npu else content
        if on_npu:
            torch_for(self._device).npu.synchronize()
        placement = library.Placement.DEVICE if on_npu else library.Placement.HOST
        shape = list(contents.shape[1:])
        desc = library.CacheDesc(len(tensors), shape, library.DataType.DT_UINT8, placement)
        addresses = [memory_of("a tensor", tensor).address for tensor in tensors]
        manager = self._datadist.cache_manager
        if blocks:
            key = library.BlocksCacheKey(self._cluster, model)
            cache = manager.register_blocks_cache(desc, addresses, key, remote_accessible=True)
        else:
            cache = manager.register_cache(desc, addresses, remote_accessible=True)
        self._caches[model] = cache, tensors
        return int(cache.cache_id)

    def contents(self, model: int) -> Bytes:
        cache, tensors = self._caches[model]
        arrays = tensors if self._device == "cpu" else [tensor.cpu().numpy() for tensor in tensors]
        return np.stack(arrays).reshape(len(arrays), *cache.cache_desc.shape)

    def link(self, *peers: tuple[int, int]) -> list[Status]:
        clusters = []
        for cluster, port in peers:
            clusters.append(self._info(cluster))
            clusters[-1].append_local_ip_info(_HOST, 0)
            clusters[-1].append_remote_ip_info(_HOST, port)
        _, codes = self._datadist.link_clusters(clusters, _TIMEOUT_MS)
        return [Status(int(code)) for code in codes]

    def unlink(self, cluster: int) -> Status:
        code, _ = self._datadist.unlink_clusters([self._info(cluster)], _TIMEOUT_MS, force=True)
        return Status(int(code))

    def pull(
        self, cluster: int, src: list[int], dst: list[int], model: int = 0, **keywords: Any
    ) -> Status:
        key = self._library.BlocksCacheKey(cluster, model)
        pull = self._datadist.cache_manager.pull_blocks
        return self._status(pull, key, self._caches[0][0], src, dst, **keywords)

    def pull_slot(
        self, cluster: int, cache_id: int, src: int, model: int, dst: int, size: int
    ) -> Status:
        key = self._library.CacheKeyByIdAndIndex(cluster, cache_id, src)
        pull = self._datadist.cache_manager.pull_cache
        return self._status(pull, key, self._caches[model][0], dst, size, tensor_num_per_layer=1)

    def _info(self, cluster: int) -> Any:
        info = self._library.LLMClusterInfo()
        info.remote_cluster_id = cluster
        return info

    def _status(self, call: Callable[..., None], *args: Any, **keywords: Any) -> Status:
        try:
            call(*args, **keywords)
        except self._library.LLMException as error:
            return outcome_of(error).status
        return Status.SUCCESS


def _obey(pipe: Connection, kind: type) -> None:
    engine = kind()
    while True:
        try:
            name, args, keywords = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, getattr(engine, name)(*args, **keywords)))
        except Exception as error:
            pipe.send((False, f"{name} raised {type(error).__name__}: {error}"))


class Child:
    """A process with an object of some class, whose methods are called as if it were here."""

    def __init__(self, kind: type) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs, kind), daemon=True)
        self._process.start()
        theirs.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        try:
            self._pipe.send((name, args, keywords))
            if not self._pipe.poll(_PATIENCE):
                self.kill()
                raise Breach(f"{name} did not return within {_PATIENCE:.0f} s")
            ok, value = self._pipe.recv()
        except (EOFError, OSError):
            raise Breach(f"the process died in {name}") from None
        if not ok:
            raise Breach(value)
        return value

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self.kill()


class Side(Child):
    """An Engine in a process, and what it is started with."""

    def __init__(self, module: str, device: str, options: Options, kind: type = Engine) -> None:
        super().__init__(kind)
        self.cluster = secrets.randbits(63) | 1 << 63  # pdkv's ids use all 64 bits
        self._module, self._device, self._options = module, device, options

    def begin(self, port: int | None, wait_ms: int = _TIMEOUT_MS) -> Status:
        terms = self._module, self._device, self.cluster, port, self._options, wait_ms
        return Status(self.start(*terms))


class _Pair:
    """The two sides, with a random source cache and an empty destination, not yet linked."""

    def __init__(self, prompt: Side, decode: Side) -> None:
        self.prompt, self.decode = prompt, decode
        self.port = next(free_ports(_HOST, None))
        self.source, self.expected = _noise(_SHAPE), np.zeros(_SHAPE, np.uint8)
        _expect("init with a listen port", prompt.begin(self.port), Status.SUCCESS)
        _expect("init without one", decode.begin(None), Status.SUCCESS)
        prompt.register(0, self.source)
        decode.register(0, self.expected)

    def link(self, want: Status = Status.SUCCESS) -> None:
        _expect("link_clusters", self.decode.link((self.prompt.cluster, self.port)), [want])

    def try_pull(self, src: list[int], dst: list[int], **keywords: Any) -> Status:
        return Status(self.decode.pull(self.prompt.cluster, src, dst, **keywords))

    def pull(self, src: list[int], dst: list[int], **keywords: Any) -> None:
        _expect("pull_blocks", self.try_pull(src, dst, **keywords), Status.SUCCESS)
        self.expected[:, dst] = self.source[:, src]
        self.compare(0, self.expected)

    def compare(self, model: int, expected: Bytes) -> None:
        _expect("counting wrong bytes", int((self.decode.contents(model) != expected).sum()), 0)


def _noise(shape: tuple[int, ...]) -> Bytes:
    return np.random.default_rng().integers(1, 256, shape, np.uint8)


def _expect(what: str, got: object, want: object) -> None:
    if got != want:
        raise Breach(f"{what} gave {got}, not {want}")


def scattered_blocks_arrive_and_nothing_else_changes(pair: _Pair) -> None:
    pair.link()
    pair.pull([7, 2, 3, 0], [1, 4, 5, 2])
    pair.pull([6], [0], label="a keyword that the library does not know")


def layer_ranges_select_single_tensors(pair: _Pair) -> None:
    pair.link()
    layers = {"src_layer_range": range(1, 4), "dst_layer_range": range(3)}
    status = pair.try_pull([5], [2], tensor_num_per_layer=1, **layers)
    _expect("pull_blocks", status, Status.SUCCESS)
    pair.expected[:3, 2] = pair.source[1:, 5]
    pair.compare(0, pair.expected)


def the_model_id_names_the_source_cache(pair: _Pair) -> None:
    pair.source = _noise((4, 20, 4096))
    pair.prompt.register(1 << 20, pair.source)
    pair.link()
    pair.pull([19], [1], model=1 << 20)
    _expect("an unknown model id", pair.try_pull([0], [0], model=2), Status.KV_CACHE_NOT_EXIST)


def pull_cache_reads_part_of_a_slot_of_another_size(pair: _Pair) -> None:
    there, here = _noise((1, 4, 8192)), np.zeros((1, 3, 12288), np.uint8)
    cache_id = pair.prompt.register(1, there, blocks=False)
    pair.decode.register(1, here, blocks=False)
    pair.link()
    status = pair.decode.pull_slot(pair.prompt.cluster, cache_id, 3, 1, 1, 5000)
    _expect("pull_cache", status, Status.SUCCESS)
    here[0, 1, :5000] = there[0, 3, :5000]
    pair.compare(1, here)


def a_refused_pull_writes_nothing_and_spares_the_link(pair: _Pair) -> None:
    _expect("a pull before linking", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()
    for src, dst in (([], []), ([0, 1], [0]), ([0], [8])):
        _expect(f"a pull of {src} into {dst}", pair.try_pull(src, dst), Status.PARAM_INVALID)
    pair.pull([3], [3])


def a_link_is_made_again_only_after_a_forced_unlink(pair: _Pair) -> None:
    pair.link()
    pair.link(Status.ALREADY_LINK)
    for _ in range(2):
        _expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster), Status.SUCCESS)
    _expect("a pull after it", pair.try_pull([0], [0]), Status.NOT_YET_LINK)
    pair.link()  # over the half that the prompt side still has
    pair.pull([1], [2])
    _expect("unlinking by id alone", pair.prompt.unlink(pair.decode.cluster), Status.SUCCESS)


def a_failed_link_leaves_the_rest_of_its_batch(pair: _Pair) -> None:
    nobody = 1, next(free_ports(_HOST, None))
    statuses = pair.decode.link(nobody, (pair.prompt.cluster, pair.port))
    _expect("link_clusters", statuses, [Status.LINK_FAILED, Status.SUCCESS])
    pair.pull([1], [2])


def a_restarted_side_can_be_linked_again(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.finalize()
    _expect("init after finalize", pair.prompt.begin(pair.port), Status.SUCCESS)
    pair.source = _noise(_SHAPE)
    pair.prompt.register(0, pair.source)
    pair.link(Status.ALREADY_LINK)
    _expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster), Status.SUCCESS)
    pair.link()
    pair.pull([1], [2])


def a_killed_peer_does_not_hang_the_reader(pair: _Pair) -> None:
    pair.link()
    pair.pull([1], [1])
    pair.prompt.kill()
    pair.try_pull([2], [2])  # any status will do: pdkv counts nothing that is not confirmed
    _expect("a forced unlink", pair.decode.unlink(pair.prompt.cluster), Status.SUCCESS)
    pair.link(Status.LINK_FAILED)
    pair.decode.finalize()


def a_listen_port_in_use_fails_init(pair: _Pair) -> None:
    pair.decode.finalize()
    _expect("init", pair.decode.begin(pair.port), Status.FAILED)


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


def run_check(
    name: str, module: str, devices: Sequence[str] = ("cpu", "cpu"), options: Options = None
) -> Verdict:
    """Runs one check on a module ("pdkv.sim" or "llm_datadist") and the two sides' devices."""
    with (
        closing(Side(module, devices[0], options)) as prompt,
        closing(Side(module, devices[1], options)) as decode,
    ):
        try:
            CHECKS[name](_Pair(prompt, decode))
        except Breach as breach:
            return Verdict(name, False, str(breach))
    return Verdict(name, True, "")


def run_checks(module: str, devices: Sequence[str] = ("cpu", "cpu")) -> Iterator[Verdict]:
    """Runs every check. The real library needs two NPUs, such as ("npu:0", "npu:1")."""
    for name in CHECKS:
        yield run_check(name, module, devices)
