"""Ascend's forms of a decode cache in NumPy, by the rules of vllm-ascend 0.35.0rc1.

Nothing here uses pdkv. The rules are those with which its MooncakeLayerwiseConnector converts a
prompt's KV, in `save_kv_layer`.
"""

import numpy as np


def to_nz(blocks):
    """Reorders [block, token, head, value] as `trans_nd_to_nz` does. The shape stays the same.

    A block is a matrix of tokens by channels. It is cut into tiles of 16 tokens by 32 bytes, which
    are stored column by column. So a column of tiles has one lane of every token, in order.
    """
    count, tokens = blocks.shape[:2]
    lane = 32 // blocks.dtype.itemsize
    columns = blocks.reshape(count, tokens, -1, lane).swapaxes(1, 2)
    return np.ascontiguousarray(columns).reshape(blocks.shape)


def from_nz(blocks):
    count, tokens = blocks.shape[:2]
    lane = 32 // blocks.dtype.itemsize
    rows = blocks.reshape(count, -1, tokens, lane).swapaxes(1, 2)
    return np.ascontiguousarray(rows).reshape(blocks.shape)


def c8(values, multiplier, offset):
    """C8 is one torch operator after another, so each result is rounded to the operands' dtype."""
    with np.errstate(over="ignore", invalid="ignore"):
        shifted = (values * multiplier).astype(values.dtype) + offset
    assert shifted.dtype == values.dtype
    return _to_int8(shifted)


def fa(values, multiplier, offset):
    """FA is one kernel, AscendQuantV2, which widens its three operands to float32 first."""
    values, multiplier, offset = (np.float32(each) for each in (values, multiplier, offset))
    with np.errstate(over="ignore", invalid="ignore"):
        return _to_int8(values * multiplier + offset)


def _to_int8(values):
    return np.clip(np.rint(values.astype(np.float32)), -128, 127).astype(np.int8)
