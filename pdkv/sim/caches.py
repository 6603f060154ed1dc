"""llm_datadist's descriptions of caches, and the keys that name a peer's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

from pdkv.sim.codes import INT64, UINT32, UINT64, check_int, check_type, invalid


class Placement(IntEnum):
    HOST = 0
    DEVICE = 1


class DataType(Enum):
    """Used only to count bytes. As in the library, there is no fp8."""

    DT_FLOAT = "float32"
    DT_FLOAT16 = "float16"
    DT_BF16 = "bfloat16"
    DT_DOUBLE = "float64"
    DT_INT8 = "int8"
    DT_INT16 = "int16"
    DT_INT32 = "int32"
    DT_INT64 = "int64"
    DT_UINT8 = "uint8"
    DT_UINT16 = "uint16"
    DT_UINT32 = "uint32"
    DT_UINT64 = "uint64"
    DT_BOOL = "bool8"


class CacheDesc:
    """`num_tensors` tensors of one shape, with blocks on axis 0."""

    def __init__(
        self,
        num_tensors: int,
        shape: Sequence[int],
        data_type: DataType,
        placement: Placement = Placement.DEVICE,
    ) -> None:
        check_int("num_tensors", num_tensors, UINT32)
        check_type("shape", shape, list, tuple)
        for extent in shape:
            check_int("an entry of shape", extent, INT64)
        check_type("data_type", data_type, DataType)
        check_type("placement", placement, Placement)
        if not shape:
            raise invalid("shape is empty")
        self.num_tensors = num_tensors
        self.shape = list(shape)
        self.data_type = data_type
        self.placement = placement

    @property
    def size(self) -> int:
        """The bytes in one tensor."""
        # Each DataType's value has its width in bits as its only digits.
        bits = int("".join(filter(str.isdigit, self.data_type.value)))
        return math.prod(self.shape) * bits // 8


@dataclass(frozen=True, eq=False)
class Cache:
    """A registered cache. As in the library, this object does not keep its memory alive."""

    cache_id: int
    cache_desc: CacheDesc
    tensor_addrs: list[int]
    is_blocks_cache: bool = True  # the library has other kinds too


class BlocksCacheKey:
    """Names a blocks cache. Registration looks only at `model_id`."""

    def __init__(self, cluster_id: int, model_id: int = 0) -> None:
        check_int("cluster_id", cluster_id, UINT64)
        check_int("model_id", model_id, UINT64)
        self.cluster_id = cluster_id
        self.model_id = model_id
