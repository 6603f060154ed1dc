"""These tests need vLLM. `scripts/test vllm` runs them in environments that have it."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("vllm") else ["*.py"]
