import itertools

import numpy as np
import pytest
from pdkv.cache.copier import NativeCopier
from pdkv.cache.torch_copier import TorchCopier

import pdkv
from pdkv.cache import digest
from pdkv.cache.layout import Cut, Selection

each_copier = pytest.mark.parametrize("copier", [NativeCopier, TorchCopier])


def digester(tokens, copier=NativeCopier, block_size=4):
    """Over [tensor, token, head, byte]. It gives the digest of the first `count` tokens."""
    tensors = tuple(each.reshape(-1, block_size, *each.shape[1:]) for each in tokens)
    cache = pdkv.KVCache({"0": tensors}, block_size=block_size)
    cuts = tuple(Cut(at, 0, tokens.shape[2]) for at in range(len(tokens)))
    made, blocks = digest.Digester(cache._layout, copier(cache)), list(range(len(tensors[0])))
    return lambda count=tokens.shape[1]: made.digest(Selection(cuts, blocks, 0, count))


def noise(*shape):
    return np.random.RandomState(0).randint(0, 256, shape).astype(np.uint8)


@each_copier
@pytest.mark.parametrize("block_size", [3, 16])
def test_it_is_the_function_that_peers_expect(copier, block_size):
    of = digester(noise(2, 4800, 3, 333), copier, block_size)  # several pieces, none aligned
    assert of(4799).hex() == "681156384755941fad7b7ff6bffc11f0"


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


def test_a_row_may_be_larger_than_a_piece():
    tokens = np.zeros((1, 2, 1, digest._PIECE_BYTES + 6), np.uint8)
    of = digester(tokens, block_size=1)
    before, tokens[0, 1, 0, -1] = of(), 1
    assert of() != before


def test_a_device_that_computes_otherwise_is_refused(monkeypatch):
    monkeypatch.setattr(digest.Digester, "_sum_on_device", lambda *_: 2**63 - 1)
    with pytest.raises(ArithmeticError, match="int64"):
        digester(noise(1, 4, 1, 4), TorchCopier)
