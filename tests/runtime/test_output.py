"""Structured output, by the provider's own mode and by a tool."""

import dataclasses
import json
from typing import TypedDict

import msgspec
import pydantic
import pytest

from enfold import Agent, OutputError, before_model
from enfold.testing import ScriptedModel
from support.agents import assert_valid, call, echo, results

pytestmark = pytest.mark.anyio


class AsStruct(msgspec.Struct):
    n: int


@dataclasses.dataclass
class AsDataclass:
    n: int


class AsDict(TypedDict):
    n: int


class AsModel(pydantic.BaseModel):
    n: int


@pytest.fixture(params=[True, False], ids=["native", "by tool"])
def answering(request):
    def make(output_type, *answers, **settings):
        native = request.param
        script = [json.dumps(a) if native else call("final_answer", **a) for a in answers]
        model = ScriptedModel(script, native_output=native)
        return Agent(model, output_type=output_type, **settings)

    return make


@pytest.mark.parametrize("kind", [AsStruct, AsDataclass, AsDict, AsModel])
async def test_a_wrong_answer_is_fed_back_and_the_right_one_is_typed(answering, kind):
    agent = answering(kind, {"n": "many"}, {"n": 3})
    result = await agent.run("go", thread_id="t")
    assert result.output == (await agent.resume("t")).output == kind(n=3)
    assert "not accepted" in agent.model.requests[1].messages[-1].text
    assert_valid(result.messages)


async def test_the_request_has_the_schema_one_way_or_the_other(answering):
    agent = answering(list[int], {"value": [1]})
    assert (await agent.run("go")).output == [1]
    (sent,) = agent.model.requests
    schema = sent.output.schema if agent.model.native_output else sent.tools[0].parameters
    assert schema["properties"] == {"value": {"type": "array", "items": {"type": "integer"}}}
    assert sent.tool_choice == (None if agent.model.native_output else "required")


async def test_feedback_is_bounded(answering):
    agent = answering(AsStruct, *[{}] * 9, max_corrections=2)
    with pytest.raises(OutputError, match="`n`"):
        await agent.run("go")
    assert len(agent.model.requests) == 3


async def test_prose_two_answers_and_a_wrong_one_beside_a_tool_all_go_on():
    script = [
        "Three, I think.",
        [call("final_answer", "1", n=1), call("final_answer", "2", n=2)],
        [call("final_answer"), call("echo", "2", text="a")],
        [call("final_answer", n=3), call("echo", "2", text="b")],
    ]
    agent = Agent(ScriptedModel(script, native_output=False), tools=[echo], output_type=AsStruct)
    result = await agent.run("go")
    assert result.output == AsStruct(3)
    assert [r.is_error for r in results(result.messages)] == [True, True, True, False, False, False]


async def test_a_run_that_ends_with_no_answer_is_an_error(answering):
    stop = before_model(lambda state, run: {"jump_to": "end"})
    with pytest.raises(OutputError, match="without a AsStruct"):
        await answering(AsStruct, middleware=[stop]).run("go")
