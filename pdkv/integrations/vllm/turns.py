"""Finds the offers of a chat's earlier turns, from the prompt of a later one.

A decode engine is told nothing of chats, so this goes by the tokens. A later prompt starts with all
of an earlier turn's; or, if the template drops the model's reasoning, with that turn's question.

The search takes one pass over the prompt, however many offers there are. A start is filed under a
hash of its whole strides of tokens, and keeps the few that are left over. A false match could only
end an offer early.
"""

from collections.abc import Sequence
from typing import NamedTuple

_STRIDE = 64
# A prompt ends in a few tokens that only open the answer, such as "<think>". A later prompt has
# others in their place.
_OPENING = 8


class _Start(NamedTuple):
    rest: tuple[int, ...]  # its tokens after the whole strides
    whole: bool  # it is all that is on offer, and not only the question


class Turns:
    def __init__(self) -> None:
        self._starts: dict[int, dict[str, list[_Start]]] = {}  # by hash, then by the offer's name
        self._hashes: dict[str, set[int]] = {}  # under which each offer is filed

    def add(self, name: str, context: bytes, tokens: Sequence[int], num_prompt_tokens: int) -> None:
        hashes = _hashes(context, tokens)
        question = min(num_prompt_tokens - _OPENING, len(tokens))
        self._hashes[name] = set()
        for length in {len(tokens), question} if question > 0 else {len(tokens)}:
            strides = length // _STRIDE
            start = _Start(tuple(tokens[strides * _STRIDE : length]), whole=length == len(tokens))
            self._starts.setdefault(hashes[strides], {}).setdefault(name, []).append(start)
            self._hashes[name].add(hashes[strides])

    def remove(self, name: str) -> None:
        for each in self._hashes.pop(name):
            del self._starts[each][name]
            if not self._starts[each]:
                del self._starts[each]

    def before(self, context: bytes, prompt: Sequence[int]) -> list[tuple[str, bool]]:
        """The offers whose question this prompt starts with, and whether it has all the offer."""
        found: dict[str, bool] = {}
        for strides, each in enumerate(_hashes(context, prompt)):
            following = tuple(prompt[strides * _STRIDE : (strides + 1) * _STRIDE])
            for name, starts in self._starts.get(each, {}).items():
                for rest, whole in starts:
                    if len(rest) < len(following) and following[: len(rest)] == rest:
                        found[name] = whole or found.get(name, False)
        return list(found.items())


def _hashes(context: bytes, tokens: Sequence[int]) -> list[int]:
    """Of the first 0, 1, 2 and so on whole strides."""
    hashes = [hash(context)]
    for end in range(_STRIDE, len(tokens) + 1, _STRIDE):
        hashes.append(hash((hashes[-1], *tokens[end - _STRIDE : end])))
    return hashes
