import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdkv import InvalidArgumentError, Ticket
from pdkv.ticket import PromptDigest, admit, signed

KEY = bytes(32)
seeded = settings(max_examples=300, deadline=None, derandomize=True)
ids = st.from_regex(r"[0-9a-f]{32}", fullmatch=True)
tickets = st.builds(
    Ticket,
    version=st.just(1),
    address=st.integers(1, 65535).map("127.0.0.1:{}".format),
    incarnation=ids,
    offer=ids,
    num_tokens=st.integers(1, 2**31 - 1),
    lease=st.floats(0.001, 1e6),
    shared=st.booleans(),
    digest=ids | st.just(""),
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
        assert msgspec.structs.replace(admitted, identity="", linger=0.0) == ticket  # only hints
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
        Ticket.from_dict(Ticket(1, address, "a", "b", 1, 1.0).to_dict())


def test_a_stored_ticket_of_format_1_still_opens():
    stored = (
        '{"version": 1, "address": "127.0.0.1:7000", "incarnation": "0a", "offer": "0b",'
        ' "num_tokens": 3, "lease": 30.0, "shared": false,'
        ' "digest": "9bc919affe30eff3fbaa68ed2ec1a548",'
        ' "signature": "aeaeb71c67c40cf7bceebfd3888eeca1"}'
    )
    ticket = admit(json.loads(stored), [KEY], insecure=False)
    assert PromptDigest([1, 2, 3, 4], b"salt").matches(ticket)
    assert not PromptDigest([1, 2, 4], b"salt").matches(ticket)
    assert not PromptDigest([1, 2, 3], None).matches(ticket)
    with pytest.raises(InvalidArgumentError, match="format version 2"):
        Ticket.from_dict(json.loads(stored) | {"version": 2})
