"""Frames and tickets that the last release wrote."""

import json

import msgspec
import pytest

from pdkv.control import framing
from pdkv.control.keys import derive
from pdkv.ticket import PromptDigest, admit
from tests.released import RECORDED

FRAMES = json.loads((RECORDED / "frames.json").read_text())
TICKETS = json.loads((RECORDED / "tickets.json").read_text())
DECODERS = {"requests": framing.decode_requests, "replies": framing.decode_replies}


def without_new_fields(ours, theirs):
    if isinstance(theirs, dict):
        return {name: without_new_fields(ours[name], value) for name, value in theirs.items()}
    if isinstance(theirs, list):
        return [without_new_fields(*pair) for pair in zip(ours, theirs, strict=True)]
    return ours


@pytest.mark.parametrize(("side", "name"), [(side, n) for side in FRAMES for n in FRAMES[side]])
def test_a_recorded_frame_is_read_and_written_as_it_was(side, name):
    frame = bytes.fromhex(FRAMES[side][name])
    again = framing.encode(DECODERS[side](frame))
    ours, theirs = (msgspec.msgpack.decode(each[8:]) for each in (again, frame))
    if name == "Stage":  # its selection is an array, so the new field has no name, and comes last
        assert ours[0][1]["selection"].pop() == 0
    assert again[:8] == frame[:8] and without_new_fields(ours, theirs) == theirs


@pytest.mark.parametrize("name", TICKETS)
def test_a_recorded_ticket_is_admitted_and_written_as_it_was(name):
    keys = [] if name == "unsigned" else [derive(b"open sesame").ticket]
    ticket = admit(TICKETS[name], keys, insecure=False)
    assert ticket.to_dict() == TICKETS[name]
    assert PromptDigest(range(30), b"salt").matches(ticket) == (name == "signed")
