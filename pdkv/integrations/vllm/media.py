"""Tells whether the two engines of a request got the same images, audio and video.

A prompt's tokens hold only placeholders for its media. Some proxies send the real image to the
prompt engine alone, and give the decode engine a blank one or none. If the decode engine then
computes those placeholders, it answers about no picture. So the engine that is called first
describes its prompt in a note, and the other compares that with its own. The note is no part of the
ticket, since it is needed most when there is no KV to pull. It is not signed either: it decides
only whether its own request runs, and the ticket still decides which KV may be loaded.

vLLM's hashes alone will not do. They include the model's path, a client may choose them, and some
engines make none. So the note also has a checksum of the tensors that the encoder would get.
"""

import hashlib
import platform
import secrets
from array import array
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import numpy as np
import torch

NOTE = "pdkv_media"  # its key in `kv_transfer_params`

# A prompt engine that was called second gives its verdict as this part of its ticket's identity.
PART = "media"
SAME = "the same on both sides"
NOT_SAME = "not the same"

_ROW_BYTES = 8 * 509  # a prime number of words, so that no image's rows line up with these


class Note(msgspec.Struct, frozen=True):
    """One engine's description of a prompt and its media.

    The strings are digests. They are salted, so that notes do not reveal which prompts are equal.
    """

    salt: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    num_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    tokens: str
    text: str  # the tokens that are no placeholders
    count: int  # of images and the like
    processing: str  # all that decides how they become tensors
    tensors: str | None  # what the encoder would get, if the scheduler has that
    hashes: str | None  # vLLM's own of the media, if it makes any

    @staticmethod
    def read(given: object) -> "Note | None":
        try:
            return msgspec.convert(given, Note, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            return None


class Media:
    """Writes this engine's notes, and compares them with another engine's."""

    def __init__(self, config: Any, options: str, *, hashed: bool) -> None:
        model = config.model_config
        self._hashed = hashed
        # With a cache in shared memory, the scheduler has an address in place of the tensors.
        settings = model.multimodal_config
        self._has_tensors = not (settings and settings.mm_processor_cache_type == "shm")
        software = [version(name) for name in ("transformers", "torch")]
        self._processing = ascii([options, model.dtype, platform.machine(), software]).encode()

    def note(self, request: Any) -> dict[str, Any]:
        return msgspec.structs.asdict(self._note(request, secrets.token_hex(8)))

    def difference(self, theirs: Note, request: Any) -> str | None:
        """How the request's media differ from those of the same prompt in the other engine."""
        if not (theirs.count or request.mm_features):
            return None
        return _difference(theirs, self._note(request, theirs.salt))

    def difference_if_same_prompt(self, theirs: Note, request: Any) -> str | None:
        """Like `difference`, but None if the note is about another prompt.

        For a list of prompts, vLLM answers with one note, which then comes with each of them.
        """
        if not (theirs.count or request.mm_features):
            return None
        ours = self._note(request, theirs.salt, theirs.num_tokens)
        if ours.tokens == theirs.tokens:
            return _difference(theirs, ours)
        # A stand-in of another size has another number of placeholders, amid the same text.
        ours = self._note(request, theirs.salt)
        return _difference(theirs, ours) if ours.text == theirs.text else None

    def _note(self, request: Any, salt: str, stop: int | None = None) -> Note:
        """A note about the prompt's tokens before `stop`, and the media among them."""
        tokens = array("q", (request.prompt_token_ids or [])[:stop])
        features = [each for each in request.mm_features if each.mm_position.offset < len(tokens)]
        tensors = None
        hashes = None
        if self._has_tensors and all(each.data is not None for each in features):
            tensors = _digest(salt, _checksum([each.data.get_data() for each in features]))
        if self._hashed:
            hashes = _digest(salt, ascii([each.identifier for each in features]).encode())
        return Note(
            salt=salt,
            num_tokens=len(tokens),
            tokens=_digest(salt, tokens.tobytes()),
            text=_digest(salt, _text(tokens, features)),
            count=len(features),
            processing=_digest(salt, self._processing),
            tensors=tensors,
            hashes=hashes,
        )


def _difference(theirs: Note, ours: Note) -> str | None:
    if ours.count != theirs.count:
        return f"it has {ours.count} media item(s) here and {theirs.count} in the other engine"
    if not ours.count or (ours.tensors and ours.tensors == theirs.tensors):
        return None
    if ours.tensors and theirs.tensors and ours.processing == theirs.processing:
        return "its media are not those that the other engine got"
    if ours.hashes and ours.hashes == theirs.hashes:
        return None
    return (
        "its media are not those that the other engine got, or cannot be compared with them "
        "because the engines differ in the model's path or in how they process media"
    )


def _digest(salt: str, value: bytes) -> str:
    return hashlib.sha256(salt.encode() + value).hexdigest()[:32]


def _text(tokens: "array[int]", features: Sequence[Any]) -> bytes:
    """The prompt's tokens without the placeholders for media."""
    is_text = np.ones(len(tokens), dtype=bool)
    for each in features:
        place = each.mm_position
        is_text[place.offset : place.offset + place.length] = False
    return np.asarray(tokens)[is_text].tobytes()


def _checksum(value: Any) -> bytes:
    """A checksum of tensors, which may be in lists and dicts.

    It cuts a tensor's bytes into rows and adds those up. A real hash would stall the scheduler.
    """
    if isinstance(value, dict):
        return b"".join(key.encode() + _checksum(value[key]) for key in sorted(value))
    if isinstance(value, list | tuple):
        return b"".join(map(_checksum, value))
    if not torch.is_tensor(value):
        return ascii(value).encode()
    flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    whole = len(flat) - len(flat) % _ROW_BYTES
    sums = flat[:whole].reshape(-1, _ROW_BYTES).view(np.uint64).sum(axis=0)
    return b"%a%b%b" % (tuple(value.shape), sums.tobytes(), flat[whole:].tobytes())
