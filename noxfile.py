"""`nox` runs lint, types and tests. `nox -l` lists the slower sessions too."""

import os

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def pytest(session, *args, pins=(), env=None):
    session.install("-e", EVERYTHING, *group("test"), *pins)
    session.run("pytest", *args, *session.posargs, env=env)


@nox.session
def lint(session):
    """Check all code with ruff, and the layers with import-linter."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = os.pathsep.join(["runtime", "middleware", "cli"])
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})


@nox.session
def types(session):
    """Check the source with strict mypy, and the programs in tests/typing with pyright too."""
    session.install("-e", EVERYTHING, *group("types"))
    session.run("mypy")
    no_update_check = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    session.run("pyright", "--project", "tests/typing", env=no_update_check)


@nox.session
def tests(session):
    """Run the tests on asyncio and trio."""
    pytest(session, "-n", "auto")


@nox.session
def docs(session):
    """Build the manual into site/. A broken link or docstring fails it."""
    session.install(*group("docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session
def real_model(session):
    """Run the tests that need the embedded model or a llama-server."""
    pytest(session, "-m", "real_model")


@nox.session
def slow(session):
    """Run the tests that take long or install a peer."""
    pytest(session, "-m", "slow and not real_model")


@nox.session
def front_ends(session):
    """Run the npm clients of the AI SDK and of AG-UI, and the React example in Chromium."""
    quietly = "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"
    for folder in "tests/serve/npm", "examples/react_chat":
        with session.chdir(folder):
            session.run("npm", "install", *quietly, external=True)
    session.run("npm", "--prefix", "examples/react_chat", "run", "build", external=True)
    pytest(session, "-m", "npm", "tests/serve")


@nox.session(python="3.13")
@nox.parametrize("loop", ["plain", "uvloop", "eager"])
def variants(session, loop):
    """Run the tests on Python 3.13: as they are, on uvloop, and with eager tasks."""
    pytest(session, "-n", "auto", env={"ENFOLD_TEST_LOOP": loop})


@nox.session(python="3.11")
def lowest(session):
    """Run the tests at the lowest declared versions of the core dependencies."""
    pins = [need.replace(">=", "==") for need in PROJECT["project"]["dependencies"]]
    pytest(session, "-n", "auto", pins=pins)


@nox.session
def bench(session):
    """Run `bench/NAME.py ARGS...`; by default, the comparison with other runtimes."""
    session.install("-e", EVERYTHING, *group("bench"))
    name, *args = session.posargs or ["compare"]
    if name == "deployed" and ("vercel" in args or "--rows" not in args):
        with session.chdir("bench/peers/vercel"):
            session.run("npm", "install", "--no-package-lock", "--ignore-scripts", external=True)
    session.run("python", f"bench/{name}.py", *args)
