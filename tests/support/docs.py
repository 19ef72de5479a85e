"""Reading the manual, as it is now and as it was released, and running its code."""

import ast
import functools
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import anyio

ROOT = Path(__file__).parents[2]
RELEASE = "e4f668f"
ASYNCIO_ONLY = {"interop.md"}  # as LangChain's models are
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def current_pages():
    """The text of each page, by its path."""
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in paths}


@functools.cache
def released_pages():
    """The same for the release. It needs a clone with its history."""

    def git(*args):
        done = subprocess.run(["git", *args], cwd=ROOT, capture_output=True, encoding="utf-8")
        assert not done.returncode, f"{done.stderr}Try `git fetch --unshallow`."
        return done.stdout

    paths = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split()
    return {path: git("show", f"{RELEASE}:{path}") for path in paths if path.endswith(".md")}


def blocks(text, name, language):
    """The compiled blocks that are fenced as that language."""
    for match in FENCE.finditer(text):
        if match[1] == language:
            source = "\n" * text.count("\n", 0, match.start(2)) + match[2]  # keep line numbers
            yield compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def run_page(text, name, monkeypatch):
    """Run the `python` blocks in order, in one namespace."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for code in blocks(text, name, "python"):
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, vars(module))
        else:  # it may start a loop of its own
            await anyio.to_thread.run_sync(eval, code, vars(module))
