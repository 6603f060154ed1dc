"""The tests in this folder need SGLang, and `scripts/test sglang` runs them where it is installed.

Those in `mocked/` use stand-ins for SGLang's objects, and run with the rest of the suite.
"""

import os
from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("sglang") else ["test_*.py"]

os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
