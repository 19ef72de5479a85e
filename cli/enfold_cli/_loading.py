"""Finding the agent that `module:name` or `path.py:name` stands for."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from enfold import Agent

from ._errors import UsageError

TARGET_HELP = "the agent, as module:name or path.py:name"


def load_agent(target: str) -> Agent[Any]:
    """Import the agent. An error in the user's own code keeps its traceback."""
    found = load_object(target)
    if not isinstance(found, Agent):
        hint = " Call it in the module, and name its result." if callable(found) else ""
        raise UsageError(f"{target} is a {type(found).__name__}, not an Agent.{hint}")
    return found


def load_object(target: str) -> Any:
    """Import whatever `target` names. The name may be dotted."""
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise UsageError(
            f"Name the agent as module:name or path.py:name, such as app:agent; got {target!r}."
        )
    module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no {name!r}. {_agents_in(module)}")
        found = getattr(found, part)
    return found


def _agents_in(module: ModuleType) -> str:
    names = [name for name, value in vars(module).items() if isinstance(value, Agent)]
    return f"Its agents: {', '.join(names)}." if names else "It defines no Agent at its top level."


def _search_first(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))


def _import_module(name: str) -> ModuleType:
    if not all(name.split(".")) or "/" in name:
        raise UsageError(f"{name!r} is not a module name. Write pkg.app:agent or pkg/app.py:agent.")
    _search_first(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise UsageError(
            f"There is no module {name!r} in {Path.cwd()} or among the installed packages."
        ) from None


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().absolute()
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    # Import it under its full name, so that its relative imports work and that other processes
    # can unpickle what it defines.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    _search_first(Path.cwd())
    _search_first(root)
    name = ".".join(parts)
    if "." not in "".join(parts):
        module = importlib.import_module(name)
        if path.samefile(getattr(module, "__file__", None) or root):
            return module
    raise UsageError(
        f"{path} cannot be imported as {name!r}: the name has a dot in it, or belongs to another "
        "module. Rename the file."
    )
