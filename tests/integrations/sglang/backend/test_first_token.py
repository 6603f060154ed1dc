from types import SimpleNamespace

import torch

from pdkv.integrations.sglang.first_token import FirstToken, Handover
from pdkv.integrations.sglang.retraction import Api


def first_token(**buffers):
    addresses = [each.data_ptr() for each in buffers.values()]
    return FirstToken(SimpleNamespace(**buffers), addresses)


def test_a_row_is_left_as_sglang_made_it():
    """There, -1 says that the prefill server ran no draft."""
    indices = torch.full((2, 4), -1)
    buffers = first_token(output_dsa_topk_indices=indices)
    indices[1] = 7
    buffers.clear(1)
    assert (indices == -1).all()


def test_a_large_buffer_costs_only_what_a_request_has_filled():
    there, here = (torch.zeros(2, 2 << 20, dtype=torch.uint8) for _ in range(2))
    sender, receiver = first_token(info=there), first_token(info=here)
    there[1, 5] = 9
    here[0] = 1  # an earlier request's
    attachment = Handover(sender.read(1), Api(1), None).encode()
    receiver.write(0, Handover.decode(attachment).rows)
    assert len(attachment) < 100 and torch.equal(here[0], there[1])


def test_only_one_of_the_servers_need_have_the_flag_for_checksums():
    token, sums = torch.zeros(2, 1), torch.zeros(2, 8)
    rows = first_token(token=torch.ones(2, 1)).read(0)
    first_token(token=token, kv_checksum=sums).write(1, rows)
    assert token[1] == 1
