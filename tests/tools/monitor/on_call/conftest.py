import pytest

pytest.register_assert_rewrite(
    *(f"tests.tools.monitor.on_call.{name}" for name in ("faults", "fleet", "routine"))
)
