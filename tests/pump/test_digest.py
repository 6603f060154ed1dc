"""The digest that `verify` compares, which csrc/pump/copier.h defines."""

import itertools

import numpy as np
import pytest

import pdkv
from pdkv.cache.layout import Cut, Selection
from tests.pump.copiers import OnDevice, OnHost

each_copier = pytest.mark.parametrize("copier", [OnHost, OnDevice])

PIECE_BYTES, LINE_WORDS = 2 << 20, 1024


def digester(tokens, copier=OnHost, block_size=4):
    """Over [tensor, token, head, byte]. It gives the digest of the first `count` tokens."""
    tensors = tuple(each.reshape(-1, block_size, *each.shape[1:]) for each in tokens)
    cache = pdkv.KVCache({"0": tensors}, block_size=block_size)
    cuts = tuple(Cut(at, 0, tokens.shape[2]) for at in range(len(tokens)))
    made, blocks = copier(cache), list(range(len(tensors[0])))
    return lambda count=tokens.shape[1]: made.digest(Selection(cuts, blocks, 0, count))


def noise(*shape):
    return np.random.RandomState(0).randint(0, 256, shape).astype(np.uint8)


def weights(first, count):
    """SplitMix64's outputs from the seed 0, made odd."""
    mixed = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31) | np.uint64(1)


def digest_by_numpy(pieces):
    numbers = []
    for piece in pieces:
        padded = np.pad(piece.ravel(), (0, -piece.size % (4 * LINE_WORDS)))
        lines = padded.view("<i4").astype(np.int64).view(np.uint64).reshape(-1, LINE_WORDS)
        weighted = lines * weights(0, LINE_WORDS) * weights(LINE_WORDS, len(lines))[:, None]
        numbers.append(weighted.sum(dtype=np.uint64))
    return np.array(numbers, "<u8").tobytes()


@each_copier
@pytest.mark.parametrize("block_size", [3, 16])
def test_it_is_the_function_that_peers_expect(copier, block_size):
    tokens = noise(2, 4800, 3, 333)  # several pieces, none aligned
    first, second = tokens[:, :4799]
    # A piece ends at a multiple of 2,048 of these rows, or where a tensor does.
    pieces = [each[at : at + 2048] for each in (first, second) for at in (0, 2048, 4096)]
    digest = digester(tokens, copier, block_size)(4799)
    assert digest == digest_by_numpy(pieces)
    assert digest[:16].hex() == "8edf7952d639456e2c25cbb814f61560"


@each_copier
def test_small_tensors_share_a_piece(copier):
    tokens = noise(5, 64, 3, 33)
    assert digester(tokens, copier)(61) == digest_by_numpy([tokens[:, :61]])


@each_copier
def test_every_bit_counts_and_none_after_the_last_token(copier):
    tokens = noise(2, 8, 1, 5)
    of = digester(tokens, copier)
    right = of(7)
    for place, bit in itertools.product(np.ndindex(tokens.shape), range(8)):
        tokens[place] ^= 1 << bit
        assert (of(7) == right) == (place[1] == 7)
        tokens[place] ^= 1 << bit


@pytest.mark.parametrize("width", [4, 4096, 1 << 20], ids=["words", "lines", "pieces"])
def test_the_place_of_a_sign_bit_counts(width):
    tokens = np.zeros((2, 8, 1, width), np.uint8)
    of, seen = digester(tokens), set()
    for token in tokens.reshape(16, width):
        token[3::4] = 0x80
        seen.add(of())
        token[:] = 0
    assert len(seen | {of()}) == 17


@each_copier
def test_a_row_may_be_larger_than_a_piece(copier):
    tokens = noise(1, 2, 1, PIECE_BYTES + 6)
    assert digester(tokens, copier, block_size=1)() == digest_by_numpy(tokens[0])
