"""The public API is what the docs show.

test_docs.py runs their examples. These tests check the rest: that the names, options, flags and
routes in their prose and tables exist. api.txt lists the exported names, so that a change to them
is deliberate, and the reference is built from it. To write it anew, run `python tests/test_api.py`.
"""

import argparse
import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from enfold import Agent, Run
from enfold.serve import create_app
from enfold.testing import ScriptedModel
from enfold.threads import Threads
from enfold_cli._main import COMMANDS
from support.docs import FENCE, current_pages, released_pages

RECORD = Path(__file__).with_name("api.txt")
MODULES = [
    "enfold",
    *(f"enfold.{name}" for name in ("actors", "batch", "langchain", "mcp", "models")),
    *(f"enfold.{name}" for name in ("serve", "stores", "testing", "threads")),
    "enfold_middleware",
]
# These pages also show the names of another library, and of enfold's private parts.
MIXED_PAGES = ("docs/from-langchain.md", "docs/architecture.md")

both_manuals = pytest.mark.parametrize(
    "pages", [current_pages, pytest.param(released_pages, marks=pytest.mark.slow)]
)


@functools.cache
def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def code_in(text):
    """The fenced blocks, and the spans of code in the prose."""
    fenced = [match[2] for match in FENCE.finditer(text)]
    return fenced + re.findall(r"`([^`]+)`", FENCE.sub("", text))


def shown(pages, pattern):
    """The matches of a pattern in the code of the manual."""
    texts = (text for page, text in pages().items() if page not in MIXED_PAGES)
    found = {one for text in texts for code in code_in(text) for one in re.findall(pattern, code)}
    assert found
    return sorted(found)


def accepts(function, keyword):
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def test_the_exported_names_are_those_recorded():
    assert sorted(exported()) == RECORD.read_text().split()


def test_every_exported_class_and_function_has_a_docstring():
    defined = {
        path: thing
        for path, thing in exported().items()
        if inspect.isclass(thing) or inspect.isfunction(thing)
    }
    assert not [path for path, thing in defined.items() if not thing.__doc__]


@both_manuals
def test_the_imports_shown_work(pages):
    for line in shown(pages, r"(?m)^from enfold\S* import (?:\([^)]+\)|[\w, ]+$)"):
        exec(line, {})


@both_manuals
def test_the_options_shown_in_calls_exist(pages):
    by_name = {path.rpartition(".")[2]: thing for path, thing in exported().items()}
    missing = [
        f"{name}({keyword}=)"
        for name, arguments in shown(pages, r"(?<![\w.])(\w+)\(((?:[^()]|\([^()]*\))*)\)")
        for keyword in re.findall(r"(?:^|,)\s*(\w+)=(?!=)", re.sub(r"\([^()]*\)", "", arguments))
        if name in by_name and not accepts(by_name[name], keyword)
    ]
    assert not missing


@both_manuals
def test_the_attributes_shown_exist(pages):
    owners = {"agent": Agent(ScriptedModel([])), "run": Run, "threads": Threads}
    found = shown(pages, r"(?<![\w/\"'.-])(agent|run|threads)\.(?!py\b|db\b)(\w+)")
    assert not [f"{owner}.{name}" for owner, name in found if not hasattr(owners[owner], name)]


@both_manuals
def test_the_flags_shown_exist(pages):
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"enfold_cli.{command}").add_arguments(parser)
        used = " ".join(shown(pages, rf"(?m)\benfold {command}\b(?:\\\n|[^|\n])*"))
        flags = set(re.findall(r"--[\w-]+", used))
        assert flags <= set(re.findall(r"--[\w-]+", parser.format_help())), command


@both_manuals
def test_the_routes_shown_exist(pages):
    def shape(path):
        return re.sub(r"\{\w+\}", "{}", path)

    app = create_app(Agent(ScriptedModel([])), allow=["list_threads"], approver=lambda: "boss")
    paths = app.openapi()["paths"]
    served = {(method.upper(), shape(path)) for path in paths for method in paths[path]}
    found = shown(pages, r"^(GET|POST|PATCH|DELETE) (/[\w/{}-]*)")
    assert {(method, shape(path)) for method, path in found} <= served


@pytest.mark.parametrize("module", MODULES[1:-1])
def test_a_module_can_be_the_first_thing_used(module):
    code = f"import enfold; {module}; print(enfold.Agent.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Agent\n"


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted(exported())) + "\n")
