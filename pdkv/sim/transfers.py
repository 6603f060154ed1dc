"""CacheManager: registering caches and pulling from a peer's."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pdkv import _native
from pdkv.sim.caches import BlocksCacheKey, Cache, CacheDesc, CacheKeyByIdAndIndex
from pdkv.sim.codes import (
    INT64,
    UINT32,
    LLMException,
    check_int,
    check_type,
    invalid,
    not_simulated,
)
from pdkv.sim.instance import Instance
from pdkv.sim.link import Link, Remote
from pdkv.sim.table import Entry, Local
from pdkv.status import Status


class CacheManager:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            not_simulated("CacheManager", name)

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
            cache_desc, addrs, is_blocks=True, model_id=model_id, accessible=remote_accessible
        )

    def register_cache(
        self,
        cache_desc: CacheDesc,
        addrs: list[int],
        cache_keys: Sequence[object] = (),
        remote_accessible: bool | None = None,
    ) -> Cache:
        if cache_keys:
            raise invalid("pdkv.sim has no cache_keys: pull by CacheKeyByIdAndIndex")
        self._before_registering()
        return self._instance.table.add(
            cache_desc, addrs, is_blocks=False, model_id=None, accessible=remote_accessible
        )

    def unregister_cache(self, cache_id: int) -> None:
        check_int("cache_id", cache_id, INT64)
        self._instance.table.remove(cache_id)

    def pull_blocks(
        self,
        src_cache_key: BlocksCacheKey,
        dst_cache: Cache,
        src_blocks: Sequence[int] = (),
        dst_blocks: Sequence[int] = (),
        **keywords: Any,
    ) -> None:
        """As in the library, a block is the destination's size and shapes are not compared."""
        check_type("src_cache_key", src_cache_key, BlocksCacheKey)
        check_type("src_blocks", src_blocks, list, tuple)
        check_type("dst_blocks", dst_blocks, list, tuple)
        link, local = self._ends(src_cache_key.cluster_id, dst_cache, blocks=True)
        remote = _reachable(link, link.by_model.get(src_cache_key.model_id), local)
        source, destination = _selections(remote.entry, local.entry, keywords)
        try:
            plan = _native.plan_blocks(
                remote.tensors,
                source,
                local.tensors,
                destination,
                src_blocks,
                dst_blocks,
                local.entry.stride,
            )
        except TypeError:
            raise TypeError("src_blocks and dst_blocks must hold plain ints, 0 or more") from None
        except ValueError as error:
            raise invalid(str(error)) from None
        self._run(link, remote, plan, keywords)

    def pull_cache(
        self,
        cache_key: CacheKeyByIdAndIndex,
        cache: Cache,
        batch_index: int = 0,
        size: int = -1,
        **keywords: Any,
    ) -> None:
        """Reads the first `size` bytes of one batch entry of each tensor."""
        check_type("cache_key", cache_key, CacheKeyByIdAndIndex)
        check_int("batch_index", batch_index, UINT32)
        check_int("size", size, INT64)
        link, local = self._ends(cache_key.cluster_id, cache, blocks=False)
        remote = _reachable(link, link.by_id.get(cache_key.cache_id), local)
        source, destination = _selections(remote.entry, local.entry, keywords)
        there, here = remote.entry.stride, local.entry.stride
        size = here if size == -1 else size
        if not 0 < size <= min(there, here):
            raise invalid(f"size is {size}, but an entry has {there} bytes there and {here} here")
        offsets = cache_key.batch_index * there, batch_index * here
        try:
            plan = _native.plan_bytes(
                remote.tensors, source, local.tensors, destination, *offsets, size
            )
        except (TypeError, ValueError) as error:
            raise invalid(f"batch_index: {error}") from None
        self._run(link, remote, plan, keywords)

    def _before_registering(self) -> None:
        if self._instance.closed:
            raise LLMException("this LLMDataDist has been finalized", status_code=Status.FAILED)
        self._instance.faults.suffer("register")

    def _ends(self, peer: int, cache: Cache, *, blocks: bool) -> tuple[Link, Local]:
        instance = self._instance
        check_type("the destination cache", cache, Cache)
        if cache.is_blocks_cache != blocks:
            raise invalid("pull_blocks is for blocks caches, and pull_cache for the others")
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
        if link is not None:
            return link, local
        if peer in instance.inbound:
            raise LLMException(
                "in pdkv.sim only the side that called link_clusters can pull",
                status_code=Status.FEATURE_NOT_ENABLED,
            )
        raise LLMException(f"cluster {peer} is not linked", status_code=Status.NOT_YET_LINK)

    def _run(
        self, link: Link, remote: Remote, plan: _native.Plan, keywords: dict[str, Any]
    ) -> None:
        instance = self._instance
        assert remote.route is not None
        modelled = 0.0
        if profile := instance.settings.profile:
            sizes = plan.run_sizes()
            one_tensor = sum(profile.seconds(size) * n for size, n in Counter(sizes).items())
            modelled = one_tensor * (plan.reads // len(sizes))
        call = "probe" if keywords.get("label") == "probe" else "pull"
        with link.busy:
            if link.refusal:
                raise LLMException(link.refusal[1], status_code=link.refusal[0])
            strike = instance.faults.strike(call, link.peer, link.port)
            link.read(remote.route, plan, instance.settings.timeout, modelled, strike)
        instance.counters.add(plan, modelled)


def _reachable(link: Link, remote: Remote | None, local: Local) -> Remote:
    if remote is None:
        raise LLMException(
            f"cluster {link.peer} had no such cache when it was linked",
            status_code=Status.KV_CACHE_NOT_EXIST,
        )
    if remote.route is None or not local.entry.accessible:
        raise invalid("both caches must be registered with remote_accessible=True")
    if local.since > link.bound:
        raise LLMException(
            f"cache {local.entry.cache_id} was registered after linking: link again",
            status_code=Status.FAILED,
        )
    return remote


def _selections(
    source: Entry, destination: Entry, keywords: dict[str, Any]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The first tensor and the number of tensors, on each side."""
    per_layer = keywords.get("tensor_num_per_layer", 2)
    check_int("tensor_num_per_layer", per_layer, UINT32)
    if per_layer == 0:
        raise invalid("tensor_num_per_layer must be positive")
    return (
        _selection("src_layer_range", keywords, len(source.addresses), per_layer),
        _selection("dst_layer_range", keywords, len(destination.addresses), per_layer),
    )


def _selection(
    name: str, keywords: dict[str, Any], tensors: int, per_layer: int
) -> tuple[int, int]:
    layers = keywords.get(name)
    if layers is None:
        return 0, tensors
    check_type(name, layers, range)
    if layers.step != 1 or layers.start < 0:
        raise invalid(f"{name} is {layers}, but needs a step of 1 and a start of 0 or more")
    if not layers:
        return 0, tensors  # as in the library, an empty range means every layer
    if tensors % per_layer or layers.stop * per_layer > tensors:
        raise invalid(f"{name} is {layers}, but there are {tensors} tensors, {per_layer} a layer")
    return layers.start * per_layer, len(layers) * per_layer
