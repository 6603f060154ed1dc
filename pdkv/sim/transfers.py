"""The library's CacheManager: registering caches, and pulling blocks from a peer's.

A pull is checked much as the library checks it, turned into a plan of merged reads, and run on its
link. What does not depend on the block ids is checked once and kept with the link, as `Ends`.
"""

import ctypes
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from pdkv import _native
from pdkv.sim import codes
from pdkv.sim.caches import BlocksCacheKey, Cache, CacheDesc
from pdkv.sim.codes import INT64, UINT32, LLMException, check_int, check_type, invalid
from pdkv.sim.instance import Instance
from pdkv.sim.link import Ends, Link
from pdkv.sim.releases import Release
from pdkv.sim.table import Entry, LocalCache
from pdkv.status import Status

_FIRST_TENSOR = (0, 1)  # as a selection: the first, and how many
_LISTS = (list, tuple)
_Layers = tuple[range | None, range | None, int]  # source range, destination range, tensors a layer


class CacheManager:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            codes.not_simulated("CacheManager", name)

    def register_blocks_cache(
        self,
        cache_desc: CacheDesc,
        addrs: list[int],
        blocks_cache_key: BlocksCacheKey | None = None,
        remote_accessible: bool | None = None,
    ) -> Cache:
        check_type("blocks_cache_key", blocks_cache_key, BlocksCacheKey, type(None))
        model_id = blocks_cache_key.model_id if blocks_cache_key else None
        self._before_registering()
        return self._instance.table.add(
            cache_desc, addrs, model_id=model_id, accessible=remote_accessible
        )

    def unregister_cache(self, cache_id: int) -> None:
        check_int("cache_id", cache_id, INT64)
        self._check_live()
        self._instance.unregister(cache_id)

    def pull_blocks(
        self,
        src_cache_key: BlocksCacheKey,
        dst_cache: Cache,
        src_blocks: Sequence[int] = (),
        dst_blocks: Sequence[int] = (),
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
        label: str = "",
        **ignored: object,
    ) -> None:
        """As in the library, a block is the destination's size and shapes are not compared.

        The library ignores keywords that it does not know. `label="probe"` is one: here it makes
        the call match faults on "probe" in place of those on "pull".
        """
        if not isinstance(src_cache_key, BlocksCacheKey):
            raise TypeError(f"src_cache_key must be a BlocksCacheKey, not {src_cache_key!r}")
        if type(src_blocks) not in _LISTS or type(dst_blocks) not in _LISTS:
            raise TypeError("src_blocks and dst_blocks must be lists or tuples")
        layers = src_layer_range, dst_layer_range, tensor_num_per_layer
        link, ends = self._find(src_cache_key.cluster_id, src_cache_key.model_id, dst_cache, layers)
        try:
            plans = [_plan_blocks(ends.source.tensors, ends, src_blocks, dst_blocks)]
        except TypeError:
            raise TypeError("src_blocks and dst_blocks must hold plain ints, 0 or more") from None
        except ValueError as error:
            if ends.source.entry.size % ends.dst_stride == 0:
                raise invalid(str(error)) from None
            plans = _plan_ragged(ends, src_blocks, dst_blocks)
        for plan in plans:
            self._run(link, ends, plan, label, dst_blocks)

    def _check_live(self) -> None:
        if self._instance.closed:
            raise LLMException("this LLMDataDist has been finalized", status_code=Status.FAILED)

    def _before_registering(self) -> None:
        self._check_live()
        self._instance.faults.suffer("register")

    def _find(self, peer: int, model_id: int, cache: Cache, layers: _Layers) -> tuple[Link, Ends]:
        instance = self._instance
        if not isinstance(cache, Cache):
            raise TypeError(f"the destination must be a Cache, not {cache!r}")
        if instance.closed:
            raise invalid("this LLMDataDist has been finalized")
        if peer == instance.cluster_id:
            raise invalid(f"cluster {peer} cannot pull from itself")
        local = instance.table.caches.get(cache.cache_id)
        if local is None:
            raise LLMException(
                f"cache {cache.cache_id} is not registered", status_code=Status.KV_CACHE_NOT_EXIST
            )
        with instance.links_lock:
            link = instance.links.get(peer)
        if link is None and peer in instance.readers and not instance.settings.hixl:
            raise LLMException(
                f"cluster {peer} dialled this link, and in pdkv.sim it can be read over it only if "
                "it has listen_ip_info and PDKV_SIM_TRANSPORT can reach its caches",
                status_code=Status.FEATURE_NOT_ENABLED,
            )
        if link is None:
            raise LLMException(f"cluster {peer} is not linked", status_code=Status.NOT_YET_LINK)
        key = model_id, cache.cache_id, layers
        ends = link.ends.get(key)
        if ends is None:
            ends = _match(link, model_id, local, layers, instance.settings.release)
            self._read_table(link, ends)
            link.ends[key] = ends
        return link, ends

    def _read_table(self, link: Link, ends: Ends) -> None:
        """The library's first pull on a link reads the peer's table. One byte stands in for it."""
        instance = self._instance
        with link.busy:
            if link.has_table or link.refusal:
                return
            byte = ctypes.c_char()
            here = _native.Tensors([ctypes.addressof(byte)], 1)
            there = ends.source.tensors
            plan = _native.plan_bytes(there, _FIRST_TENSOR, here, _FIRST_TENSOR, 0, 0, 1)
            with instance.table_buffer:
                strike = instance.faults.strike("table", link.peer, link.port)
                link.read(ends.route, plan, instance.settings.timeout, 0.0, strike)
            link.has_table = True

    def _run(
        self, link: Link, ends: Ends, plan: _native.Plan, label: str, into: Sequence[int]
    ) -> None:
        """Runs a plan that writes the blocks `into`, with any fault and profile, and counts it."""
        instance = self._instance
        reads = plan.reads
        if reads > ends.most_reads:
            raise invalid(
                f"{len(plan.run_sizes())} runs do not fit one call: in this release, tensors + "
                f"2 * runs may be {instance.settings.release.most_entries} at most"
            )
        modelled = 0.0
        if link.profile:
            sizes = plan.run_sizes()
            one_tensor = sum(link.profile.seconds(size) * n for size, n in Counter(sizes).items())
            modelled = one_tensor * (reads // len(sizes))
        call = "probe" if label == "probe" else "pull"
        with link.busy:
            if link.refusal:
                raise LLMException(link.refusal.message, status_code=link.refusal.status)
            if link.tether and link.goes_unanswered():
                link.time_out(ends.route, plan, instance.settings.timeout)
            strike = instance.faults.strike(call, link.peer, link.port)
            link.read(ends.route, plan, instance.settings.timeout, modelled, strike)
            if strike:
                size = ends.dst_stride
                strike.spoil([ends.dst_address + at * size for at in into[:2]], size)
        # These need no lock: Python switches threads only at calls and loops.
        instance.calls += 1
        instance.reads += reads
        instance.nbytes += plan.nbytes
        instance.modelled_seconds += modelled


def _match(link: Link, model_id: int, local: LocalCache, layers: _Layers, release: Release) -> Ends:
    """Checks that the peer's cache can be read into the local one, in these layers."""
    remote = link.by_model.get(model_id)
    if remote is None:
        raise LLMException(
            f"cluster {link.peer} had no cache {model_id} when it was linked",
            status_code=Status.KV_CACHE_NOT_EXIST,
        )
    if remote.route is None or not local.entry.accessible:
        raise invalid("both caches must be registered with remote_accessible=True")
    if max(local.owners) > link.last_cache_id:
        raise invalid(f"cache {local.entry.cache_id} was registered after linking: link again")
    src_layers, dst_layers, per_layer = layers
    check_int("tensor_num_per_layer", per_layer, UINT32)
    if per_layer == 0:
        raise invalid("tensor_num_per_layer must be positive")
    src_tensors = _select("src_layer_range", src_layers, remote.entry, per_layer)
    dst_tensors = _select("dst_layer_range", dst_layers, local.entry, per_layer)
    first, count = dst_tensors
    counted = len(local.entry.addresses) if release.counts_every_tensor else count
    most_runs = (release.most_entries - counted) // 2
    return Ends(
        route=remote.route,
        source=remote,
        src_tensors=src_tensors,
        destination=local.tensors,
        dst_tensors=dst_tensors,
        dst_stride=local.entry.stride,
        dst_address=local.entry.addresses[first],
        most_reads=most_runs * count,
    )


def _plan_blocks(
    source: _native.Tensors, ends: Ends, src: Sequence[int], dst: Sequence[int]
) -> _native.Plan:
    return _native.plan_blocks(
        source, ends.src_tensors, ends.destination, ends.dst_tensors, src, dst, ends.dst_stride
    )


def _plan_ragged(ends: Ends, src: Sequence[int], dst: Sequence[int]) -> list[_native.Plan]:
    """Plans a call whose source is not a whole number of the destination's blocks.

    The library then cuts the last run short: it reads only as many bytes as the source has left
    over after its last whole block.
    """
    block = ends.dst_stride
    entry = ends.source.entry
    left_over = entry.size % block
    rounded_down = _native.Tensors(entry.addresses, entry.size - left_over)
    rounded_up = _native.Tensors(entry.addresses, entry.size - left_over + block)
    try:
        run_sizes = _plan_blocks(rounded_up, ends, src, dst).run_sizes()
        last_run = len(src) - run_sizes[-1] // block  # where it starts in the lists
        plans = []
        if last_run:
            plans.append(_plan_blocks(rounded_down, ends, src[:last_run], dst[:last_run]))
        short_run = _native.plan_bytes(
            ends.source.tensors,
            ends.src_tensors,
            ends.destination,
            ends.dst_tensors,
            src[last_run] * block,
            dst[last_run] * block,
            left_over,
        )
    except ValueError as error:
        raise invalid(str(error)) from None
    return [*plans, short_run]


def _select(name: str, layers: range | None, entry: Entry, per_layer: int) -> tuple[int, int]:
    """The tensors of a range of layers: the first, and how many."""
    check_type(name, layers, range, type(None))
    tensors = len(entry.addresses)
    if layers is not None and (layers.step != 1 or layers.start < 0):
        raise invalid(f"{name} is {layers}, but needs a step of 1 and a start of 0 or more")
    if not layers:
        return 0, tensors  # as in the library, an empty range means every layer
    if tensors % per_layer or layers.stop * per_layer > tensors:
        raise invalid(f"{name} is {layers}, but there are {tensors} tensors, {per_layer} a layer")
    return layers.start * per_layer, len(layers) * per_layer
