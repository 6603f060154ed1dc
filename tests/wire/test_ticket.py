import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdkv import InvalidArgumentError, Ticket
from pdkv.settings import limits
from pdkv.wire.ticket import PromptDigest, admit, signed

KEY = bytes(32)
seeded = settings(max_examples=300, deadline=None, derandomize=True)
ids = st.from_regex(r"[0-9a-f]{32}", fullmatch=True)
tickets = st.builds(
    Ticket,
    version=st.just(2),
    address=st.integers(1, 65535).map("127.0.0.1:{}".format),
    incarnation=ids,
    offer=ids,
    num_tokens=st.integers(1, limits.TOKENS),
    lease=st.floats(0.001, 1e6),
    shared=st.booleans(),
    digest=ids | st.just(""),
    identity=ids.map("weights:{:.12}".format) | st.just(""),
    linger=st.floats(0, 1e6),
    lifetime=st.floats(0, 1e6),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@seeded
@given(tickets)
def test_a_ticket_survives_a_router_that_makes_every_number_a_float(ticket):
    ticket = signed(ticket, KEY)
    routed = json.loads(json.dumps(ticket.to_dict()), parse_int=float) | {"added": "by a router"}
    assert admit(routed, [b"another", KEY], insecure=False) == ticket


@seeded
@given(tickets, st.sampled_from(Ticket.__struct_fields__), anything)
def test_an_altered_ticket_is_refused_or_means_the_same(ticket, field, value):
    ticket = signed(ticket, KEY)
    try:
        admitted = admit(ticket.to_dict() | {field: value}, [KEY], insecure=False)
        assert admitted == ticket
    except InvalidArgumentError as error:
        assert len(str(error)) < 1000


@seeded
@given(anything)
def test_anything_else_is_a_malformed_ticket(value):
    with pytest.raises(InvalidArgumentError, match="malformed ticket"):
        admit(value, [], insecure=True)


@pytest.mark.parametrize(
    "address", ["localhost:1", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:1\n", "127.0.0.1;x:1"]
)
def test_a_ticket_names_only_an_ip_address_and_a_port(address):
    with pytest.raises(InvalidArgumentError, match="malformed ticket"):
        Ticket.from_dict(Ticket(2, address, "a", "b", 1, 1.0).to_dict())


OTHER_VALID_VALUES = {
    "address": "127.0.0.1:7001",
    "incarnation": "0c",
    "offer": "0c",
    "num_tokens": 4,
    "lease": 31.0,
    "shared": True,
    "readers": 2,
    "digest": "0c",
    "identity": "",
    "linger": 9.0,
    "lifetime": 9.0,
    "signature": "",
}


@pytest.mark.parametrize("field", [name for name in Ticket.__struct_fields__ if name != "version"])
def test_every_field_is_signed(field):
    """Random values are mostly refused as malformed, and never reach the signature."""
    value = OTHER_VALID_VALUES[field]
    ticket = Ticket(2, "127.0.0.1:7000", "0a", "0b", 3, 30.0, identity="a:" + "0" * 12, linger=1.0)
    with pytest.raises(InvalidArgumentError, match="not signed"):
        admit(signed(ticket, KEY).to_dict() | {field: value}, [KEY], insecure=False)


def test_a_ticket_matches_only_its_own_tokens_and_context():
    ticket = Ticket(
        2, "127.0.0.1:7000", "0a", "0b", 3, 30.0, digest="c981c516cf175e22b37d163494ffd6fa"
    )
    assert PromptDigest([1, 2, 3, 4], b"salt").matches(ticket)
    assert not PromptDigest([1, 2, 4], b"salt").matches(ticket)
    assert not PromptDigest([1, 2, 3], None).matches(ticket)


@pytest.mark.parametrize("version", [1, 3])
def test_a_ticket_of_another_version_is_refused_by_name(version):
    ticket = signed(Ticket(version, "127.0.0.1:7000", "0a", "0b", 3, 30.0), KEY)
    with pytest.raises(InvalidArgumentError, match=f"format version {version}, but .* reads 2"):
        admit(ticket.to_dict(), [KEY], insecure=False)
