"""Which addresses the `allow_dial` setting allows. Nothing is dialled here."""

import pytest

import pdkv
from pdkv import InvalidArgumentError


@pytest.mark.parametrize(
    ("rules", "host", "port", "allowed"),
    [
        (None, "127.0.0.2", 80, True),
        (None, "192.0.2.1", 80, False),
        ([], "127.0.0.1", 80, False),
        ("192.0.2.0/24, *.svc:80-81", "192.0.2.9", 1, True),
        ('["192.0.2.0/24", "*.svc:80-81"]', "Proxy.ns.svc", 81, True),
        ("192.0.2.0/24 *.svc:80-81", "proxy.svc", 82, False),
        ("*.svc", "a.test/#.svc", 80, False),
        ("*.svc", "proxy.svc.test", 80, False),
        ("127.0.0.0/8", "localhost", 80, False),
        ("127.0.0.0/8", "0x7f.1", 80, False),
    ],
)
def test_the_rules_of_allow_dial(rules, host, port, allowed):
    assert pdkv.Settings.load(allow_dial=rules).allows(host, port) == allowed


def test_an_agent_on_a_network_allows_nothing_unless_told():
    assert not pdkv.Settings.load(listen="192.0.2.1:0", secret="s").allows("127.0.0.1", 80)
    for wrong in ("*", "192.0.2.1/24", "http://a.test", "a.test:0", 5):
        with pytest.raises(InvalidArgumentError, match="allow_dial"):
            pdkv.Settings.load(allow_dial=wrong)
