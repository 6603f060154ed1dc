"""These tests need SGLang. `scripts/test sglang` runs them in an environment that has it."""

import os
from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("sglang") else ["*.py"]

os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
