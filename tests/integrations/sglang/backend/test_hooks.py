"""A release of SGLang that the plugin cannot follow is refused, by the name of what it lacks."""

import pytest

import pdkv
from pdkv.integrations.sglang import hooks, updates


def test_a_release_without_a_hook_is_refused_by_its_name(monkeypatch, caplog):
    def find(name):
        if name.endswith("create_sender"):
            raise AttributeError("no such method")
        return  # so nothing can be registered either

    monkeypatch.setattr(hooks, "_find", find)
    monkeypatch.setattr(hooks, "version", lambda _: "9.9")
    hooks.install()
    assert "SGLang 9.9 has no sglang.srt.disaggregation.prefill.Prefill" in caplog.text


def test_a_hook_that_was_not_applied_is_refused_by_its_name(monkeypatch):
    applied = {f"sglang.srt.{name}" for name in hooks._hooks() if not name.endswith("_from_ipc")}
    monkeypatch.setattr(hooks, "_find", lambda _: applied)
    with pytest.raises(pdkv.InvalidArgumentError, match=r"Manager\.update_weights_from_ipc"):
        hooks._check_hooks()


def test_a_way_to_update_that_has_no_hook_is_refused_by_its_name():
    with pytest.raises(pdkv.InvalidArgumentError, match="update_weights_from_air"):
        updates.refuse_other_updates(type("Updater", (), {"update_weights_from_air": None}))
