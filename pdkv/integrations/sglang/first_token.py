"""What the prefill server knows besides the KV: the first token, its log-probabilities and more.

SGLang keeps a row of each of its metadata buffers for a request. The rows travel as the offer's
attachment.
"""

from typing import Any

import msgspec
import torch

from pdkv.integrations.sglang.pools import tensors_of

# This buffer only seeds a draft model, and has another size on a server that runs no draft. So a
# difference in its size is no error.
_DRAFT_SEED = "output_hidden_states"


class FirstToken:
    """Those of SGLang's metadata `buffers` that it wants moved, which it names by `addresses`."""

    def __init__(self, buffers: Any, addresses: list[int]) -> None:
        self._buffers = {
            name: tensor.view(torch.uint8).flatten(1)
            for name, tensor in tensors_of(buffers)
            if tensor.data_ptr() in addresses
        }

    def read(self, row: int) -> bytes:
        """A request's rows, as an attachment. They leave the device in one copy."""
        rows = [buffer[row] for buffer in self._buffers.values()]
        on_host = torch.cat(rows).cpu().split([len(each) for each in rows])
        return msgspec.msgpack.encode(
            {name: each.numpy().data for name, each in zip(self._buffers, on_host, strict=True)}
        )

    def clear(self, row: int) -> None:
        """Zero a request's rows, or the next request that gets them could send on these values.

        SGLang fills only the buffers that a request asks for.
        """
        for buffer in self._buffers.values():
            buffer[row].zero_()

    def write(self, row: int, attachment: bytes) -> None:
        """Fill a request's rows. If their sizes differ, write nothing and raise ValueError."""
        try:
            given = msgspec.msgpack.decode(attachment, type=dict[str, bytearray])
        except msgspec.DecodeError:
            raise ValueError("the offer has no first token, so SGLang did not make it") from None
        for name, buffer in self._buffers.items():
            here = buffer.shape[1]
            there = len(given.get(name, b""))
            if here != there and name == _DRAFT_SEED:
                given[name] = bytearray(here)
            elif here != there:
                raise ValueError(
                    f"the first token's {name} has {there} bytes on the prefill server and {here} "
                    "here; start both with the same options"
                )
        for name, buffer in self._buffers.items():
            buffer[row].copy_(torch.frombuffer(given[name], dtype=torch.uint8))
