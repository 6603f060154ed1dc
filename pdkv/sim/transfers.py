"""CacheManager: registering caches and pulling from a peer's."""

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
from pdkv.sim.table import Entry, Local
from pdkv.status import Status

_FIRST_TENSOR = 0, 1
_LISTS = (list, tuple)
_Layers = tuple[range | None, range | None, int]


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
        """As in the library, a block is the destination's size and shapes are not compared."""
        if not isinstance(src_cache_key, BlocksCacheKey):
            raise TypeError(f"src_cache_key must be a BlocksCacheKey, not {src_cache_key!r}")
        if type(src_blocks) not in _LISTS or type(dst_blocks) not in _LISTS:
            raise TypeError("src_blocks and dst_blocks must be lists or tuples")
        layers = src_layer_range, dst_layer_range, tensor_num_per_layer
        link, ends = self._find(src_cache_key.cluster_id, src_cache_key.model_id, dst_cache, layers)
        try:
            plan = _native.plan_blocks(*ends.tensors, src_blocks, dst_blocks, ends.dst_stride)
        except TypeError:
            raise TypeError("src_blocks and dst_blocks must hold plain ints, 0 or more") from None
        except ValueError as error:
            if ends.source.size % ends.dst_stride == 0:
                raise invalid(str(error)) from None
            *others, plan = _plan_ragged(ends, src_blocks, dst_blocks)
            for other in others:
                self._run(link, ends, other, label, dst_blocks)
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
        with instance.gate:
            link = instance.outbound.get(peer)
        if link is None and peer in instance.inbound and not instance.settings.hixl:
            raise LLMException(
                "in pdkv.sim only the side that called link_clusters can pull",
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
        instance, byte = self._instance, ctypes.c_char()
        with link.busy:
            if link.has_table or link.refusal:
                return
            here = _native.Tensors([ctypes.addressof(byte)], 1)
            plan = _native.plan_bytes(ends.tensors[0], _FIRST_TENSOR, here, _FIRST_TENSOR, 0, 0, 1)
            with instance.table_buffer:
                strike = instance.faults.strike("table", link.peer, link.port)
                link.read(ends.route, plan, instance.settings.timeout, 0.0, strike)
            link.has_table = True

    def _run(
        self, link: Link, ends: Ends, plan: _native.Plan, label: str, into: Sequence[int]
    ) -> None:
        """`into` is the blocks that it writes."""
        instance = self._instance
        reads, nbytes, modelled = plan.reads, plan.nbytes, 0.0
        if reads > ends.most_reads:
            raise invalid(
                f"{len(plan.run_sizes())} runs do not fit one call: in this release, tensors + "
                f"2 * runs may be {instance.settings.release.most_entries} at most"
            )
        if profile := link.profile:
            sizes = plan.run_sizes()
            one_tensor = sum(profile.seconds(size) * n for size, n in Counter(sizes).items())
            modelled = one_tensor * (reads // len(sizes))
        call = "probe" if label == "probe" else "pull"
        with link.busy:
            if link.refusal:
                raise LLMException(link.refusal[1], status_code=link.refusal[0])
            strike = instance.faults.strike(call, link.peer, link.port)
            link.read(ends.route, plan, instance.settings.timeout, modelled, strike)
            if strike:
                size = ends.dst_stride
                strike.spoil([ends.dst_address + at * size for at in into[:2]], size)
        # These need no lock: Python switches threads only at calls and loops.
        instance.calls += 1
        instance.reads += reads
        instance.nbytes += nbytes
        instance.modelled_seconds += modelled


def _match(link: Link, model_id: int, local: Local, layers: _Layers, release: Release) -> Ends:
    remote = link.by_model.get(model_id)
    if remote is None:
        raise LLMException(
            f"cluster {link.peer} had no cache {model_id} when it was linked",
            status_code=Status.KV_CACHE_NOT_EXIST,
        )
    if remote.route is None or not local.entry.accessible:
        raise invalid("both caches must be registered with remote_accessible=True")
    if max(local.owners) > link.bound:
        raise invalid(f"cache {local.entry.cache_id} was registered after linking: link again")
    src_layers, dst_layers, per_layer = layers
    check_int("tensor_num_per_layer", per_layer, UINT32)
    if per_layer == 0:
        raise invalid("tensor_num_per_layer must be positive")
    source = _select("src_layer_range", src_layers, remote.entry, per_layer)
    destination = _select("dst_layer_range", dst_layers, local.entry, per_layer)
    tensors = remote.tensors, source, local.tensors, destination
    counted = len(local.entry.addresses) if release.counts_every_tensor else destination[1]
    most_reads = (release.most_entries - counted) // 2 * destination[1]
    first = local.entry.addresses[destination[0]]
    return Ends(remote.route, tensors, remote.entry, local.entry.stride, first, most_reads)


def _plan_ragged(ends: Ends, src: Sequence[int], dst: Sequence[int]) -> list[_native.Plan]:
    """If the source is no whole number of blocks, the library reads the last run only in part.

    It reads as many bytes as the source has left over.
    """
    block, rest = ends.dst_stride, ends.tensors[1:]
    left_over = ends.source.size % block
    padded = _native.Tensors(list(ends.source.addresses), ends.source.size - left_over + block)
    whole = _native.Tensors(list(ends.source.addresses), ends.source.size - left_over)
    try:
        runs = _native.plan_blocks(padded, *rest, src, dst, block).run_sizes()
        last = len(src) - runs[-1] // block
        plans = [_native.plan_blocks(whole, *rest, src[:last], dst[:last], block)] if last else []
        offsets = src[last] * block, dst[last] * block
        return [*plans, _native.plan_bytes(*ends.tensors, *offsets, left_over)]
    except ValueError as error:
        raise invalid(str(error)) from None


def _select(name: str, layers: range | None, entry: Entry, per_layer: int) -> tuple[int, int]:
    """The first tensor and the number of tensors."""
    check_type(name, layers, range, type(None))
    tensors = len(entry.addresses)
    if layers is not None and (layers.step != 1 or layers.start < 0):
        raise invalid(f"{name} is {layers}, but needs a step of 1 and a start of 0 or more")
    if not layers:
        return 0, tensors  # as in the library, an empty range means every layer
    if tensors % per_layer or layers.stop * per_layer > tensors:
        raise invalid(f"{name} is {layers}, but there are {tensors} tensors, {per_layer} a layer")
    return layers.start * per_layer, len(layers) * per_layer
