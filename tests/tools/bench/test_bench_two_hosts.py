import contextlib
import json

import pytest

from tests.engines import eventually
from tests.hosts import PROMPT, two_hosts
from tests.tools.cli.commands import PDKV, children_of, has_links, is_running, run, started

PROMPT_ROLE = [*PDKV, "bench", "--role", "prompt", "--listen", f"{PROMPT}:26000"]
DECODE_ROLE = [*PDKV, "bench", "--role", "decode", "--peer", f"{PROMPT}:26000", "--layers", "1"]
QUICK = ["-w", "mla", "-w", "tiny", "--samples", "1", "--seconds", "10ms", "--json"]


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as both:
        yield both


@contextlib.contextmanager
def prompt_role(hosts, *options, **where):
    with started(*hosts[0], *PROMPT_ROLE, *options, **where) as prompt:
        assert f"--role decode --peer {PROMPT}:26000" in prompt.stdout.readline()
        yield prompt


def test_the_right_secret_measures_over_tcp_and_any_other_is_turned_away(hosts, tmp_path):
    (secret := tmp_path / "secret").write_text("ours\n")
    with prompt_role(hosts, env={"PDKV_SECRET": "ours"}) as prompt:
        for env in ({"PDKV_SECRET": "theirs"}, {"PDKV_INSECURE": "1"}):
            assert "the same secret" in run(*hosts[1], *DECODE_ROLE, env=env, code=1)
        output = json.loads(run(*hosts[1], *DECODE_ROLE, "--secret-file", secret, *QUICK))
        assert prompt.wait() == 0
    assert output["two_hosts"]
    assert [(speed["workload"], speed["transport"]) for speed in output["speeds"]] == [
        ("mla", "tcp"),
        ("tiny", "tcp"),
    ]
    assert all(speed["checked_bytes"] == 2 * speed["pull_bytes"] for speed in output["speeds"])


def test_each_role_needs_a_secret_or_to_be_told_to_do_without(hosts):
    assert "needs a secret" in run(*hosts[0], *PROMPT_ROLE, code=2)
    assert "needs a secret" in run(*hosts[1], *DECODE_ROLE, code=2)


def test_the_decode_role_ends_when_the_prompt_role_is_killed(hosts):
    endless = ["--insecure", "-w", "mla", "--samples", "1000000"]
    with (
        prompt_role(hosts, "--insecure") as prompt,
        started(*hosts[1], *DECODE_ROLE, *endless) as decode,
    ):
        children = children_of(prompt, 1) + children_of(decode, 1)
        eventually(lambda: all(map(has_links, children)), seconds=100)
        prompt.kill()
        _, errors = decode.communicate()
    assert decode.returncode == 1 and PROMPT in errors and "Traceback" not in errors
    eventually(lambda: not any(map(is_running, children)))
