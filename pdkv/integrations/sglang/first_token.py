"""What the prefill server knows besides the KV: the first token, its log-probabilities and more.

SGLang keeps a row of each of its metadata buffers for a request. The rows travel as the offer's
attachment.
"""

from typing import Any

import msgspec
import torch

from pdkv.integrations.sglang.pools import tensors_of

# It only seeds a draft model, and has another size on a server that runs none.
_DRAFT_SEED = "output_hidden_states"


class FirstToken:
    def __init__(self, buffers: Any, addresses: list[int]) -> None:
        self._buffers = {
            name: tensor.view(torch.uint8).flatten(1)
            for name, tensor in tensors_of(buffers)
            if tensor.data_ptr() in addresses
        }

    def read(self, row: int) -> bytes:
        rows = [buffer[row] for buffer in self._buffers.values()]
        on_host = torch.cat(rows).cpu().split([len(each) for each in rows])
        return msgspec.msgpack.encode(
            {name: each.numpy().data for name, each in zip(self._buffers, on_host, strict=True)}
        )

    def clear(self, row: int) -> None:
        """SGLang fills only what a request asks for, so the next would carry this one's values."""
        for buffer in self._buffers.values():
            buffer[row].zero_()

    def write(self, row: int, attachment: bytes) -> None:
        """Raises ValueError, having written nothing, if the other server's rows differ."""
        try:
            given = msgspec.msgpack.decode(attachment, type=dict[str, bytearray])
        except msgspec.DecodeError:
            raise ValueError("the offer has no first token, so SGLang did not make it") from None
        for name, buffer in self._buffers.items():
            here, there = buffer.shape[1], len(given.get(name, b""))
            if here != there and name == _DRAFT_SEED:
                given[name] = bytearray(here)
            elif here != there:
                raise ValueError(
                    f"the first token's {name} has {there} bytes on the prefill server and {here} "
                    "here; start both with the same options"
                )
        for name, buffer in self._buffers.items():
            buffer[row].copy_(torch.frombuffer(given[name], dtype=torch.uint8))
