"""The public API, as recorded in api.txt. A line there is a promise: lines are only ever added.

After adding to the API, record it with `python tests/test_api.py`.
"""

import argparse
import functools
import importlib
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from enfold import Agent, Middleware
from enfold._api.middleware import HOOKS
from enfold.serve import create_app
from enfold.testing import ScriptedModel
from enfold_cli._main import COMMANDS

RECORD = Path(__file__).with_name("api.txt")
MODULES = [
    "enfold",
    *(f"enfold.{name}" for name in ("actors", "batch", "langchain", "mcp", "models")),
    *(f"enfold.{name}" for name in ("serve", "stores", "testing", "threads")),
    "enfold_middleware",
]
PROTOCOLS = ("__aenter__", "__aiter__", "__call__", "__enter__")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("enfold")


@functools.cache
def exported():
    modules = map(importlib.import_module, MODULES)
    return {id(getattr(module, name)) for module in modules for name in module.__all__}


def options(function, name):
    """The keys of `**name: Unpack[Options]`, if that is what it is."""
    annotation = str(function.__annotations__.get(name, ""))
    holder = function.__globals__.get(annotation.removeprefix("Unpack[").removesuffix("]"))
    return sorted(holder.__annotations__) if typing.is_typeddict(holder) else ["**"]


def parameters(path, thing):
    try:
        found = [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]
    except ValueError:  # an exception with the built-in constructor
        return
    for position, one in enumerate(found):
        if one.kind is one.VAR_KEYWORD:
            function = thing.__init__ if inspect.isclass(thing) else thing
            keys = options(function, one.name) if inspect.isfunction(function) else ["**"]
            yield from (f"{path}({key}=)" for key in keys)
        elif one.kind is one.VAR_POSITIONAL:
            yield f"{path}({position}: *)"
        elif one.name[0] != "_":
            place = "" if one.kind is one.KEYWORD_ONLY else f"{position}: "
            yield f"{path}({place}{one.name}{'' if one.default is one.empty else '='})"


def describe(path, thing):
    yield path
    if not is_ours(thing) or not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return
    if inspect.isfunction(thing):
        yield from parameters(path, thing)
        return
    lineage = [base for base in thing.__mro__ if is_ours(base)]
    public = [base for base in lineage[1:] if id(base) in exported()]
    yield from (f"{path} is a {base.__name__}" for base in public)
    if not any(thing.__init__ is base.__init__ for base in public if "__init__" in vars(base)):
        yield from parameters(path, thing)
    # Which hooks a built-in uses is its own business.
    internal = {*HOOKS, *dir(Middleware)} if Middleware in public else ()
    for base in (base for base in lineage if base not in public):
        for name in {**vars(base), **vars(base).get("__annotations__", {})}:
            if name in PROTOCOLS or (name[0] != "_" and name not in internal):
                member = getattr(thing, name, None)
                yield from describe(
                    f"{path}.{name}", member if inspect.isfunction(member) else None
                )


def flags(path, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags(f"{path} {name}", subparser)
        else:
            yield from (f"{path} {flag}" for flag in action.option_strings or [action.dest.upper()])


def public_api():
    lines, seen = set(), set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            lines.update(
                describe(f"{module.__name__}.{name}", None if id(thing) in seen else thing)
            )
            seen.add(id(thing))
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"enfold_cli.{command}").add_arguments(parser)
        lines.update(flags(f"$ enfold {command}", parser))
    for path, methods in create_app(Agent(ScriptedModel([]))).openapi()["paths"].items():
        lines.update(f"{method.upper()} {path}" for method in methods)
    return lines


def test_nothing_recorded_is_gone_and_nothing_new_is_unrecorded():
    recorded, found = set(RECORD.read_text().splitlines()), public_api()
    assert not sorted(recorded - found), "These would break programs that use them."
    assert not sorted(found - recorded), "Record these with `python tests/test_api.py`."


@pytest.mark.parametrize("module", MODULES[1:-1])
def test_a_module_can_be_the_first_thing_used(module):
    code = f"import enfold; {module}; print(enfold.Agent.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Agent\n"


if __name__ == "__main__":
    lines = public_api().union(RECORD.read_text().splitlines() if RECORD.exists() else ())
    RECORD.write_text("\n".join(sorted(lines)) + "\n")
