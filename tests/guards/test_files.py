"""Guards read text files and the names of all files."""

import pytest

from enfold import Agent, File, ToolCall, tool
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import PII, BlockedError, ContentFilter, Moderation

pytestmark = pytest.mark.anyio

NOTES = File("Ø: ann@example.com".encode("utf-16"), "text/plain; charset=utf-16", "notes.txt")
SCAN = File(b"%PDF \xff", "application/pdf", "for ann@example.com (1).pdf")


@tool
async def fetch() -> dict:
    """Get the notes."""
    return {"notes": NOTES}


async def test_pii_is_removed_from_input_and_results():
    model = ScriptedModel([ToolCall("1", "fetch"), "Read."])
    result = await Agent(model, tools=[fetch], middleware=[PII("email")]).run([NOTES, SCAN])
    notes, scan = result.messages[0].content
    assert notes.text == "Ø: [REDACTED_EMAIL]"
    assert scan == SCAN.replace(name="for [REDACTED_EMAIL] (1).pdf")
    assert result.messages[2].content[1] == notes
    assert model.requests[1].messages == result.messages[:3]


async def test_a_placeholder_from_a_file_is_restored():
    seen = []

    def repeat(request):
        seen.append(request.messages[0].content[0].text)
        return seen[0]

    agent = Agent(FunctionModel(repeat), middleware=[PII("email", strategy="reversible")])
    assert (await agent.run([NOTES])).output == NOTES.text
    assert "ann@" not in seen[0]


@pytest.mark.parametrize("file", [NOTES, SCAN], ids=["content", "name"])
@pytest.mark.parametrize(
    "guard",
    [
        PII("email", strategy="block"),
        ContentFilter("ann"),
        Moderation(lambda text: "ann@" in text, exit_behavior="error"),
    ],
    ids=lambda guard: guard.name,
)
async def test_a_file_is_blocked(guard, file):
    with pytest.raises(BlockedError):
        await Agent(ScriptedModel([]), middleware=[guard]).run(["Read.", file])
