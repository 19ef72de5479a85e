"""The plain part of a run's description can be stored, and starts the same run."""

import msgspec
import pytest

from enfold import Agent, File, Image, UserMessage, before_model
from enfold._launch.runner import describe
from enfold._run.spec import PlainSpec, RunSpec
from enfold.testing import FunctionModel

pytestmark = pytest.mark.anyio


def stored(spec):
    return msgspec.json.decode(msgspec.json.encode(spec.plain()), type=PlainSpec)


async def test_a_stored_spec_starts_the_same_run():
    parts = ["Read.", File(b"%PDF", "application/pdf"), Image.from_bytes(b"x", "image/png")]
    message = UserMessage(parts, id="a", metadata={"page": 2})
    idle = before_model(lambda state, run: None)
    spec = describe([message], "t", {"plan": "free"}, context=object(), middleware=[idle])
    loaded = RunSpec(**msgspec.structs.asdict(stored(spec.replace(caller="ann"))))
    assert (loaded.context, loaded.middleware) == (None, ())

    result = await Agent(FunctionModel(lambda request: request.run.caller)).runner.run(loaded)
    first = result.messages[0]
    assert (first, first.id, first.metadata) == (message, "a", {"page": 2})
    assert (result.output, result.thread_id, result.state["plan"]) == ("ann", "t", "free")


def test_a_resume_keeps_its_answers():
    spec = describe(thread_id="t", discard_pause=True, answers={"q": {"type": "approve"}})
    assert stored(spec) == PlainSpec((), "t", None, True, {"q": {"type": "approve"}})
