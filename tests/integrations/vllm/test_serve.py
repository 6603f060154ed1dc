"""scripts/serve, as a user runs it."""

import json
import signal
import subprocess

import psutil
import pytest

from scripts import vllm_servers as servers
from tests import ROOT

pytestmark = pytest.mark.timeout(1800)


def test_the_printed_curl_line_works_and_ctrl_c_leaves_nothing():
    ports = [f"--{name}={servers.free_port()}" for name in ("port", "prompt-port", "decode-port")]
    with subprocess.Popen(
        [ROOT / "scripts/serve", *ports], stdout=subprocess.PIPE, text=True
    ) as serve:
        try:
            lines = (line.strip() for line in serve.stdout if line.strip().startswith("curl"))
            answer = json.loads(subprocess.check_output(next(lines), shell=True))
            counters = subprocess.check_output(next(lines), shell=True, text=True)
            children = psutil.Process(serve.pid).children(recursive=True)
        finally:
            serve.send_signal(signal.SIGINT)
            serve.communicate()
    assert answer["choices"][0]["message"]["content"]
    loaded = next(line for line in counters.splitlines() if line.startswith("pdkv_loaded_tokens_t"))
    assert float(loaded.split()[-1]) == answer["usage"]["prompt_tokens"] - 1
    assert serve.returncode == 0
    assert len(children) >= 5 and not [
        child
        for child in psutil.wait_procs(children, timeout=30)[1]
        if child.status() != psutil.STATUS_ZOMBIE
    ]
