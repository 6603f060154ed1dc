"""What the prefill server knows besides the KV: the first token, its log-probabilities and more.

SGLang keeps a row of each of its metadata buffers for a request. The rows travel in the offer's
attachment, which is a `Handover`.
"""

from typing import Any

import msgspec
import torch

from pdkv.integrations.sglang.entries import tensors_of
from pdkv.integrations.sglang.retraction import Api

# This buffer only seeds a draft model, and has another size on a server that runs no draft. So a
# difference in its size is no error.
_DRAFT_SEED = "output_hidden_states"
_CHECKSUM = "kv_checksum"  # unused, since pdkv compares the bytes itself


class Row(msgspec.Struct, frozen=True, array_like=True):
    """Some buffers are sized for the worst case, so the zeros at a row's end are left out."""

    size: int
    start: bytes


class Handover(msgspec.Struct, frozen=True):
    rows: dict[str, Row]  # by buffer
    api: Api  # the prefill server's, in case the request is retracted
    engine: int | None  # the one that computed it, if the server has several

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, attachment: bytes) -> "Handover":
        try:
            return msgspec.msgpack.decode(attachment, type=cls)
        except msgspec.DecodeError:
            raise ValueError("the offer has no first token, so SGLang did not make it") from None


class FirstToken:
    """Those of SGLang's metadata `buffers` that it wants moved, which it names by `addresses`."""

    def __init__(self, buffers: Any, addresses: list[int]) -> None:
        self.use(buffers, addresses)

    def use(self, buffers: Any, addresses: list[int]) -> None:
        """SGLang makes new buffers whenever the server switches its role."""
        self._buffers = {
            name: tensor.view(torch.uint8).flatten(1)
            for name, tensor in tensors_of(buffers)
            if tensor.data_ptr() in addresses and name != _CHECKSUM
        }
        self._blank_rows = {name: buffer[0].clone() for name, buffer in self._buffers.items()}

    def read(self, row: int) -> dict[str, Row]:
        """A request's rows. They leave the device in one copy."""
        rows = [buffer[row] for buffer in self._buffers.values()]
        on_host = torch.cat(rows).cpu().split([len(each) for each in rows])
        return {
            name: Row(len(each), each.numpy().tobytes().rstrip(b"\0"))
            for name, each in zip(self._buffers, on_host, strict=True)
        }

    def clear(self, row: int) -> None:
        """Blank a request's rows, or the next request that gets them could send on these values.

        SGLang fills only the buffers that a request asks for. A blank row need not be zero.
        """
        for name, buffer in self._buffers.items():
            buffer[row].copy_(self._blank_rows[name])

    def write(self, row: int, rows: dict[str, Row]) -> None:
        """Fill a request's rows. If their sizes differ, write nothing and raise ValueError."""
        given = dict(rows)
        for name, buffer in self._buffers.items():
            here = buffer.shape[1]
            there = given[name].size if name in given else 0
            if here != there and name == _DRAFT_SEED:
                given[name] = Row(here, b"")
            elif here != there:
                raise ValueError(
                    f"the first token's {name} has {there} bytes on the prefill server and {here} "
                    "here; start both with the same options"
                )
        for name, buffer in self._buffers.items():
            whole = bytearray(given[name].start.ljust(buffer.shape[1], b"\0"))
            buffer[row].copy_(torch.frombuffer(whole, dtype=torch.uint8))
