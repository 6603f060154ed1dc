"""KV is loaded only where it means the same: `identity=`, and the operator's name for weights."""

import pytest

import pdkv
from tests.sides import BLOCKS, TOKENS, Decode, Prompt

V1 = {"weights": "v1", "adapter": "none"}


@pytest.mark.parametrize("hinted", [True, False])
def test_a_part_that_differs_is_named_and_nothing_is_loaded(prompt, decode, hinted):
    for request in "abcd":  # more than would open the breaker
        ticket = prompt.put(request, identity=V1).to_dict() | ({} if hinted else {"identity": ""})
        result = decode.load(ticket, request, identity=V1 | {"weights": "v2"})
        assert (result.status, result.loaded_tokens) == (pdkv.Status.KV_CACHE_NOT_EXIST, 0)
        assert result.message.endswith("'weights' differs: 'v1' in the offer, 'v2' in the pull")
    assert decode.load(prompt.put(identity=V1), identity=V1).ok


@pytest.mark.parametrize(("there", "here"), [(V1, None), (None, V1), (V1, {"draft": "x"})])
def test_only_parts_that_both_sides_have_are_compared(prompt, decode, there, here):
    ticket = prompt.put(identity=there)
    assert decode.check(ticket, identity=here) and decode.load(ticket, identity=here).ok


def test_a_ticket_shows_which_part_differs_and_no_value(prompt, decode, caplog):
    ticket = prompt.put(identity=V1 | {"adapter": "secret plan"}).to_dict()
    assert decode.check(ticket, identity=V1) is None
    assert "'adapter' differs" in caplog.text and "weights" not in caplog.text
    assert "secret" not in str(ticket)
    assert prompt.put("b", identity=V1).identity != prompt.put("c", identity=V1).identity


@pytest.mark.parametrize("value", ["x" * 5000, "\ud800\n"], ids=["long", "odd"])
def test_any_text_is_compared_whole(prompt, decode, value):
    assert decode.load(prompt.put(identity={"a": value}), identity={"a": value}).ok
    assert not decode.load(
        prompt.put("b", identity={"a": value}), "b", identity={"a": value + "y"}
    ).ok


@pytest.mark.parametrize("bad", ["v1", {"a": 1}, {"a,b": ""}, {str(n): "" for n in range(32)}])
def test_a_bad_identity_is_refused(prompt, bad):
    with pytest.raises(pdkv.InvalidArgumentError, match="identity"):
        prompt.offer("req", BLOCKS, TOKENS, identity=bad)


def test_a_shared_prefix_is_not_reused_for_other_weights(prompt):
    prompt.put(readers=None, identity=V1)
    with pytest.raises(pdkv.InvalidArgumentError, match="cannot be reused"):
        prompt.put(readers=None, identity={"weights": "v2"})


def test_the_name_in_a_file_counts_from_the_moment_that_it_changes(keep, tmp_path):
    name = tmp_path / "name"
    name.write_text("v1\n")
    prompt, decode = keep(Prompt(weights="v1")), keep(Decode(weights_file=name))
    assert decode.load(prompt.put()).ok
    ticket = prompt.put("b")
    name.write_text("v2\n")
    assert decode.check(ticket) is None
    assert "'weights' differs" in decode.load(ticket, "b").message
    name.unlink()
    with pytest.raises(pdkv.InvalidArgumentError, match="weights_file: cannot read"):
        decode.check(ticket)


def test_the_weights_have_one_name(monkeypatch):
    monkeypatch.setenv("PDKV_WEIGHTS_FILE", "name")
    assert pdkv.Settings.load(weights=42).weights_name() == "42"
    with pytest.raises(pdkv.InvalidArgumentError, match="both set"):
        pdkv.Settings.load(weights="a", weights_file="name")
