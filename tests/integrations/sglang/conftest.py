"""The tests in this folder need SGLang, and `scripts/test sglang` runs them where it is installed.

Those in `backend/` do without it, and run with the rest of the suite.
"""

import os
from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("sglang") else ["test_*.py"]
collect_ignore = ["npu"]  # it needs a process of its own, and runs only if it is named

os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
