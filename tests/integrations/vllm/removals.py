"""Takes one name of `required.py` out of the installed release, for the length of a test."""

import inspect
import pkgutil

import pytest
import torch

import pdkv
from pdkv.integrations.vllm import releases


def required_names(*, in_instances, owners=None, package=None):
    """Parameters for a test: each name that this release must have, with its `Need`."""
    return [
        pytest.param(need, name, id=f"{need.short_owner}.{name}")
        for _, need in releases.applicable()
        if need.in_instances == in_instances
        and (owners is None or need.short_owner in owners)
        and package in (None, need.package)
        for name in need.names.split()
    ]


def remove(monkeypatch, need, name):
    owner = pkgutil.resolve_name(need.owner)
    if need.in_instances:
        _hide_in_instances(monkeypatch, owner, name)
    elif inspect.ismodule(owner):
        monkeypatch.delattr(owner, name)
    elif owner is torch.Tensor:  # it inherits from a class in C, which cannot be changed
        monkeypatch.setattr(owner, name, None)
    elif hasattr(owner, "__members__"):  # nor can an enum
        others = {key: value for key, value in owner.__members__.items() if key != name}
        monkeypatch.setattr(need.owner.replace(":", "."), type(need.short_owner, (), others))
    else:
        monkeypatch.delitem(getattr(owner, "__dataclass_fields__", {}), name, raising=False)
        for base in owner.__mro__:
            if name in vars(base):
                monkeypatch.delattr(base, name)


def _hide_in_instances(monkeypatch, owner, name):
    """Only pdkv misses it, as if vLLM had renamed it in all of its own code."""

    def get(instance, wanted):
        asker = inspect.currentframe().f_back.f_globals["__name__"]
        if wanted == name and asker.startswith("pdkv."):
            raise AttributeError(name)
        return object.__getattribute__(instance, wanted)

    monkeypatch.setattr(owner, "__getattribute__", get)


def refusal_of(name):
    return pytest.raises(pdkv.InvalidArgumentError, match=rf"without \S*\.{name}, through which it")
