"""A wrapper that overrides nothing cannot be told from its model."""

import pytest

from enfold import Agent, File, RejectedError, TextDelta, WrappedModel, wrap_model_call
from enfold.testing import ScriptedModel
from support.agents import call, streamed

pytestmark = pytest.mark.anyio


def test_it_has_the_models_identity_at_any_depth():
    model = ScriptedModel([], context_window=100)
    outer = WrappedModel(WrappedModel(model))
    assert (outer.id, outer.context_window, outer.unwrapped) == (model.id, 100, model)


async def test_it_streams_and_the_model_gets_a_request_for_itself():
    model = ScriptedModel(["a b"])
    events, _ = await streamed(Agent(WrappedModel(model)).stream("go"))
    assert events[:2] == [TextDelta("a"), TextDelta(" b")]
    assert model.requests[0].model is model


async def test_it_has_the_models_abilities():
    model = ScriptedModel([call("final_answer", n=1)], native_output=False)
    model.supports_file = lambda file: False
    agent = Agent(WrappedModel(model), output_type={"type": "object"})
    with pytest.raises(RejectedError):
        await agent.run(File(b"%PDF", "application/pdf"))
    assert (await agent.run("go")).output == {"n": 1}
    assert model.requests[0].output is None


async def test_the_hooks_that_are_bound_to_its_model_still_run():
    @wrap_model_call
    async def shout(request):
        reply = yield request
        yield reply.replace(content=reply.content.upper())

    model = WrappedModel(ScriptedModel(["hi"]).with_middleware(shout))
    assert (await Agent(model).run("go")).output == "HI"
