"""A text file takes room, and is cut and summarized, as its text would be."""

import pytest

from enfold import Agent, File, ToolCall, UserMessage, tool
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import Filesystem, Summarization, ToolResultLimit, estimate_tokens

pytestmark = pytest.mark.anyio

LOG = File(b"disk full\n" * 20_000, "text/plain")
PDF = File(b"%PDF" * 100_000, "application/pdf", "q3.pdf")


@tool
async def fetch() -> list:
    """Get the files."""
    return [LOG, PDF]


def test_estimates():
    assert estimate_tokens([UserMessage([LOG])]) == estimate_tokens([UserMessage(LOG.text)])
    assert estimate_tokens([UserMessage([PDF])]) == 4004


@pytest.mark.parametrize("limit", [ToolResultLimit(100), Filesystem()], ids=lambda one: one.name)
async def test_a_long_text_file_in_a_result_is_shortened(limit):
    model = ScriptedModel([ToolCall("1", "fetch"), "Read."])
    await Agent(model, tools=[fetch], middleware=[limit]).run("Go")
    text, document = model.requests[1].messages[-1].content
    assert "disk full" in text
    assert (len(text) < 3000, document) == (True, PDF)


async def test_a_summary_is_written_from_text_files():
    writer = ScriptedModel(["Notes."])
    summarization = Summarization(writer, trigger=("messages", 4), keep=("messages", 1))
    small = LOG.replace(data=b"disk full")
    history = ["Hi", {"role": "assistant", "content": "Yes?"}, UserMessage([small, PDF])]
    history += [{"role": "assistant", "content": "Read."}, "And?"]
    await Agent(FunctionModel(lambda request: "Done."), middleware=[summarization]).run(history)
    assert "disk full (a file q3.pdf)" in writer.requests[0].messages[0].text
