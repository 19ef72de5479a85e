"""What all commands share: exit codes, finding an agent, and safe output."""

import io
import subprocess
import sys

import pytest

import enfold
from enfold import AssistantMessage, AuthError, Reply, TextDelta, Withdrawn
from enfold_cli import _main, main
from enfold_cli._errors import UsageError
from enfold_cli._loading import load_agent
from enfold_cli._printer import EventPrinter
from enfold_cli._terminal import one_line, safe

AGENT = """
from enfold import Agent
from enfold.testing import FunctionModel

agent = Agent(FunctionModel(lambda request: "word " * 100_000), name=__name__)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory, whose modules are forgotten after the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    (tmp_path / "shop" / "core.py").write_text(AGENT)
    (tmp_path / "shop" / "app.py").write_text("from .core import agent\ndef make(): ...")
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_no_command_shows_them_all(capsys):
    assert main([]) == 2
    err = capsys.readouterr().err
    assert all(name in err for name in _main.COMMANDS)


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"enfold {enfold.__version__}\n"


@pytest.mark.parametrize("words", [["nothing"], ["run"], ["demo", "--loop", "curio"]])
def test_misuse_is_one_line(capsys, words):
    assert main(words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("enfold: ") and "--help" in line


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (AuthError("No\nkey\x1b[2J"), 1, "enfold: No key\\x1b[2J\n"),
        (ExceptionGroup("", [AuthError("a"), UsageError("b")]), 2, "enfold: a\nenfold: b\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_expected_failures_have_no_traceback(capsys, monkeypatch, error, code, message):
    def fail(argv):
        raise error

    monkeypatch.setattr(_main, "_dispatch", fail)
    assert (main([]), capsys.readouterr().err) == (code, message)


@pytest.mark.parametrize("target", ["shop.app:agent", "shop/app.py:agent"])
def test_an_agent_is_imported_under_its_full_name(project, target):
    assert load_agent(target).name == "shop.core"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("shop.app", "module:name"),
        ("shop.gone:agent", "no module 'shop.gone'"),
        ("shop/gone.py:agent", "no file"),
        ("shop/app:agent", "not a module name"),
        ("shop.app:bot", "Its agents: agent"),
        ("shop.app:make", "is a function, not an Agent. Call it"),
        ("io.py:agent", "Rename the file"),
    ],
)
def test_a_wrong_target_names_the_remedy(project, target, message):
    (project / "io.py").write_text(AGENT)
    with pytest.raises(UsageError, match=message):
        load_agent(target)


def test_a_fault_in_the_users_module_keeps_its_traceback(project):
    (project / "shop" / "app.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        main(["run", "shop.app:agent", "Hi"])


def test_a_closed_pipe_ends_the_command_quietly(project):
    command = [sys.executable, "-m", "enfold_cli", "run", "shop.app:agent", "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_text_cannot_drive_the_terminal():
    assert safe("a\x1b[2J\r\u202e\tß\r\n") == "a\\x1b[2J\\r\\u202e\tß\n"
    assert one_line(" a\n  bcdefgh", 8) == "a bcd..."


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("kind", "shown"), [(Terminal, "Wro\nRight\n"), (io.StringIO, "Right\n")])
def test_only_a_terminal_sees_text_that_may_be_withdrawn(kind, shown):
    out, notes = kind(), io.StringIO()
    printer = EventPrinter(out, notes)
    for event in (
        TextDelta("Wro"),
        Withdrawn(),
        TextDelta("Right"),
        Reply(AssistantMessage("Right")),
    ):
        printer.show(event)
    assert out.getvalue() == shown
    assert ("withdrawn" in notes.getvalue()) is (kind is Terminal)
