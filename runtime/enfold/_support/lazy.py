"""Names that a package imports on first use."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def import_lazily(package: dict[str, Any], **modules: str) -> None:
    """Give a package, by its `globals()`, each name from the relative module set against it."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        value = package[name] = getattr(import_module(modules[name], package["__name__"]), name)
        return value

    package.update(__getattr__=get, __dir__=lambda: package["__all__"])
