"""The tutorial, followed as a reader would: its files are saved and its commands are run."""

import shlex
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from support.cli_server import serving
from support.docs import FENCE, ROOT

PROGRAMS = {"enfold": [sys.executable, "-m", "enfold_cli"], "python": [sys.executable]}
TYPED = "Refund order 1042.\ny\n"
STAND_IN = """
from enfold import ToolCall
from enfold.testing import FunctionModel

def reply(request):
    last = request.messages[-1].text
    if last.startswith(("Where", "Refund")):
        return ToolCall("1", "refund" if "Refund" in last else "order_status", {"order": 1042})
    return " ".join(["Well."] + [m.text for m in request.messages if m.role == "tool"])

model = FunctionModel(reply)
"""


def follow(folder, model):
    """Yield what each command prints. A block of code is added to the file that it names."""
    server = None
    for language, block in FENCE.findall((ROOT / "docs/tutorial.md").read_text(encoding="utf-8")):
        if language == "py":
            with (folder / block.split()[1]).open("a") as file:
                file.write(block.replace('"local"', model))
        for line in block.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line)
            if program == "curl":
                url, _, body = words
                with serving(server, cwd=folder) as client:
                    assert client.get("/playground/").status_code == 200
                    assert client.get("/threads/ada").json()["turns"] == 2
                    yield client.post(urlsplit(url).path, content=body).json()["content"]
            elif words[0] == "serve":
                server = [*PROGRAMS[program], *words]
            else:
                command = [*PROGRAMS[program], *words]
                done = subprocess.run(
                    command, cwd=folder, input=TYPED, capture_output=True, text=True
                )
                assert done.returncode == 0, done.stderr
                yield done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real_model)])
def test_each_step_does_what_the_text_says(tmp_path, real):
    if not real:
        (tmp_path / "shop.py").write_text(STAND_IN)
    printed = follow(tmp_path, '"local"' if real else "model")
    hello, tool, timed, _, recalled, thread, chat, review, served = printed

    assert hello.strip()
    assert "Oslo" in tool and "order_status gave" not in tool
    assert "order_status gave 'shipped to Oslo' in " in timed
    assert "Oslo" in recalled
    assert "Where is order 1042?" in thread and "Which city was that?" in thread
    assert "refund gave 'Order 1042 is refunded.'" in chat
    assert review.startswith("paused before refund {'order': 1042}\nrefund gave 'Order 1042 is")
    assert "Oslo" in served
