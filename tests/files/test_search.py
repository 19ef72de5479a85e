"""Finding files and lines, with ripgrep and without."""

import os
import random
import re
import shutil
import threading
import time

import anyio
import psutil
import pytest

from enfold import task_group
from enfold_middleware import FileSearch
from enfold_middleware.files import _search
from enfold_middleware.files._matcher import Matcher
from enfold_middleware.files._root import Root
from support.agents import call, on_asyncio, texts
from support.files import make, use

pytestmark = pytest.mark.anyio

needs_ripgrep = pytest.mark.skipif(not shutil.which("rg"), reason="ripgrep is not installed")
engines = pytest.mark.parametrize("use_ripgrep", [False, pytest.param(True, marks=needs_ripgrep)])

FILES = {
    "a.py": "import os\nTODO = 1  # TODO",
    "b.txt": "\ufeffTODO first\r\n-v flag\r\nlast\r\n",
    "src/c.pyi": "x = '你好'\n\n# todo\n",
    "src/deep/d.py": b"caf\xe9 TODO\n",
    ".hidden": "TODO",
    "binary": b"TODO\0",
    "empty": "",
    "node_modules/e.py": "TODO",
}


def grep(pattern, mode="content", **more):
    return call("grep_search", pattern=pattern, output_mode=mode, **more)


def glob(pattern, **more):
    return call("glob_search", pattern=pattern, **more)


async def test_glob_gives_the_newest_first(tmp_path):
    make(tmp_path, FILES)
    for age, name in enumerate(FILES):
        os.utime(tmp_path / name, (age, age))
    cases = [
        (glob("*.py"), "a.py"),
        (glob("**/*.{py,pyi}"), "src/deep/d.py\nsrc/c.pyi\na.py"),
        (glob("*/*/?.py"), "src/deep/d.py"),
        (glob("src/**"), "src/deep/d.py\nsrc/c.pyi"),
        (glob("[c-e].*", path="/src"), "src/c.pyi"),
        (glob("*", path="node_modules"), "node_modules/e.py"),
        (glob("a.py/**"), "No matches."),
        (glob("*.rs"), "No matches."),
    ]
    assert texts(await use(FileSearch(tmp_path), *(c for c, _ in cases))) == [t for _, t in cases]


@engines
async def test_grep(tmp_path, use_ripgrep):
    os.mkfifo(make(tmp_path, FILES) / "pipe")
    cases = [
        (call("grep_search", pattern="TODO"), ".hidden\na.py\nb.txt\nsrc/deep/d.py"),
        (grep("o", "count", include="*.{py,pyi}"), "a.py:1\nsrc/c.pyi:1"),
        (
            grep("(?i)todo", path="src"),
            "src/c.pyi:3:# todo\nsrc/deep/d.py:1:caf\ufffd TODO\n"
            "[Not UTF-8, so matches may be missed or shown wrongly: src/deep/d.py.]",
        ),
        (grep("^TODO|flag$", path="b.txt"), "b.txt:1:TODO first\nb.txt:2:-v flag"),
        (grep("-v"), "b.txt:2:-v flag"),
        (grep(r"'\w+'"), "src/c.pyi:1:x = '你好'"),
        (grep("^$"), "src/c.pyi:2:"),
        (grep("(?<=import )os"), "a.py:1:import os"),
        (grep(r"os\sTODO"), "No matches."),
    ]
    search = FileSearch(tmp_path, use_ripgrep=use_ripgrep)
    assert texts(await use(search, *(one for one, _ in cases))) == [text for _, text in cases]


@engines
async def test_bad_searches_are_explained(tmp_path, use_ripgrep):
    problems = [
        (grep("(open"), "unterminated subpattern"),
        (grep("[[:alpha:]]"), "nested set"),
        (grep("a\0"), "NUL"),
        (grep("a", path="none"), "No such file"),
        (glob("{a,b}" * 30), "braces"),
    ]
    got = await use(FileSearch(tmp_path, use_ripgrep=use_ripgrep), *(one for one, _ in problems))
    for result, (_, words) in zip(got, problems, strict=True):
        assert (result.is_error, words in result.text) == (True, True)


async def test_line_numbers_hold_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(_search, "_BATCH_BYTES", 12)
    make(tmp_path, {f"f{n}": "\n" * n + "hit" for n in range(6)})
    (result,) = await use(FileSearch(tmp_path), grep("hit"))
    assert result.text.split() == [f"f{n}:{n + 1}:hit" for n in range(6)]


async def test_output_is_capped_and_what_was_left_out_is_said(tmp_path):
    make(tmp_path, {f"many/{n:03}": "hit\n" * 5 for n in range(200)})
    make(tmp_path, {"wide": "hit" * 300, "huge": "hit\n" * 1000})
    search = FileSearch(tmp_path, max_output_chars=600, max_file_size_mb=0.002)
    *long, wide = await use(search, glob("**"), grep("hit"), grep("hit", include="{wide,huge}"))
    for result in long:
        assert 550 < len(result.text) < 750
        assert "[Partial: there is more" in result.text
    assert wide.text.endswith("hi [cut]\n[Not searched: 1 file(s) too large or unreadable.]")


async def test_a_glob_may_start_with_the_roots_real_path(tmp_path):
    (found,) = await use(FileSearch(make(tmp_path, {"a/b.py": ""})), glob(f"{tmp_path}/**/*.py"))
    assert found.text == "a/b.py"


async def test_a_name_that_is_not_utf8_is_still_text(tmp_path):
    make(tmp_path, {os.fsdecode(b"caf\xe9"): "hit"})
    assert texts(await use(FileSearch(tmp_path), glob("*"), grep("hit"))) == ["caf?", "caf?:1:hit"]


async def test_the_deadline_is_checked_inside_the_walk(tmp_path, monkeypatch):
    make(tmp_path, {"a": "", "b/later": ""})
    clock = iter([0] * 6)  # three to start, the listing of two names, and the first of them
    fake = type("Clock", (), {"monotonic": lambda: next(clock, 99)})
    monkeypatch.setattr("enfold_middleware.files._deadline.time", fake)
    (result,) = await use(FileSearch(tmp_path), glob("**"))
    assert result.text.startswith("a\n[Partial: the search was stopped after 30 s.")


async def test_a_pattern_that_takes_for_ever_is_stopped(tmp_path):
    make(tmp_path, {"f": "a" * 60 + "!"})
    before = psutil.Process().children()
    (result,) = await use(FileSearch(tmp_path, use_ripgrep=False, timeout=0.3), grep("(a+)+$"))
    assert "[Partial: the search was stopped" in result.text
    assert psutil.Process().children() == before


async def test_cancellation_stops_the_walk_and_closes_its_folders(tmp_path, monkeypatch):
    make(tmp_path, {f"sub/{n}": "x" for n in range(500)})
    reads, reading = [], threading.Event()

    def slow_read(self, folder, name):
        reading.set()
        time.sleep(0.05)
        reads.append(folder)
        return b"x"

    monkeypatch.setattr(Root, "read_at", slow_read)
    async with task_group() as group:
        group.start_soon(use, FileSearch(tmp_path), grep("x"))
        while not reading.is_set():
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert 0 < len(reads) < 250
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(reads[0])


PIECES = [
    *"abAkK_1 .-&~#é你ßİı^$|()",
    *(r"\w", r"\W", r"\s", r"\S", r"\d", r"\b", r"\B", r"\.", r"\t", r"\Z", r"\<", r"\1"),
    *("[a-c]", "[^a]", "[^-a]", r"[\w.]", "[a-]", "(?:a|)", "(?=a)", "(a|b1)", "(?i)", "(^a)"),
    *("*", "+", "?", "*?", "{2}", "{1,2}", "{,2}", "{0}", "++"),
]
ALPHABETS = ["abAB_1 .-\t\r", "abkKsSiI1 éÉ你ßẞſK٣，\u00a0\u2028😀", "ai1 İı²\u0301\u200d\x1c‿Ⓐ"]


@needs_ripgrep
@on_asyncio
async def test_whatever_ripgrep_is_given_it_reads_as_python_does():
    chance, by_ripgrep = random.Random(6), 0
    assert len(Matcher("(?i)ı", use_ripgrep=True)._commands(b"I\n")) == 1
    for _ in range(int(os.environ.get("ENFOLD_TEST_PATTERNS", 400))):
        pattern = chance.choice(["", "", "(?i)"])
        pattern += "".join(chance.choices(PIECES, k=chance.randint(1, 4)))
        alphabet = chance.choice(ALPHABETS)
        lines = ["".join(chance.choices(alphabet, k=chance.randint(0, 5))) for _ in range(150)]
        text = "".join(f"{line}\n" for line in lines).encode()
        matcher = Matcher(pattern, use_ripgrep=True)
        if len(matcher._commands(text)) == 2:
            by_ripgrep += 1
            hits = [f"{n}:{line}\n" for n, line in enumerate(lines, 1) if re.search(pattern, line)]
            assert (await matcher.matching(text)).decode() == "".join(hits), pattern
    assert by_ripgrep > 100
