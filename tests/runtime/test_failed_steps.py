"""What a thread keeps of a model call that failed."""

import pytest

from enfold import (
    Agent,
    AuthError,
    ServerError,
    StoreError,
    UserMessage,
    after_model,
    wrap_model_call,
)
from enfold.stores import MemoryStore
from enfold.testing import FunctionModel
from support.agents import call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


@wrap_model_call
async def count(request):
    request.run.update(calls=request.state.get("calls", 0) + 1)
    yield request


async def fail(agent, error):
    with pytest.raises(error):
        await agent.run("go", thread_id="t")


@pytest.mark.parametrize("error", [ServerError, StoreError])
async def test_the_state_is_kept(error):
    agent = scripted(error("not of this thread's store"), "done", middleware=[count])
    await fail(agent, error)
    assert (await agent.resume("t")).state["calls"] == 2


async def test_resuming_adds_no_message_twice():
    @wrap_model_call
    async def remind(request):
        request.run.update(append="Be brief.")
        yield request

    agent = scripted(ServerError(), "done", middleware=[count, remind])
    await fail(agent, ServerError)
    assert texts((await agent.resume("t")).messages) == ["go", "Be brief.", "done"]


async def test_resuming_follows_no_jump_of_the_failed_step():
    @wrap_model_call
    async def last_word(request):
        if (yield request).text == "Bye.":
            request.run.update(jump_to="end")
            yield request

    script = "Bye.", ServerError(), call("echo", text="a"), "done"
    agent = scripted(*script, tools=[echo], middleware=[count, last_word])
    await fail(agent, ServerError)
    assert texts(results((await agent.resume("t")).messages)) == ["a"]


async def test_a_reply_that_a_guard_refused_is_not_stored():
    @wrap_model_call(guard=True)
    async def refuse(request):
        raise ValueError((yield request).text)

    @wrap_model_call
    async def revise(request):
        request.run.update(append=[(yield request), UserMessage("Improve it.")])
        yield request.replace(messages=request.state["messages"])

    agent = scripted("secret", "secret", middleware=[count, refuse, revise])
    await fail(agent, ValueError)
    assert texts(await agent.history("t")) == ["go"]


async def test_nor_is_state_that_a_guard_has_yet_to_see():
    @wrap_model_call
    async def draft(request):
        request.run.update(draft=(yield request).text)
        yield request

    scrub = after_model(lambda state, run: {"draft": ""}, guard=True)
    agent = scripted("secret", ServerError(), middleware=[scrub, draft])
    await fail(agent, ServerError)
    assert "draft" not in await agent.state("t")


async def test_an_outage_of_the_store_does_not_hide_the_failure():
    class Failing(MemoryStore):
        down = False

        async def append(self, *args, **options):
            if self.down:
                raise StoreError("down")
            await super().append(*args, **options)

    async def reply(request):
        store.down = True
        raise AuthError

    store = Failing()
    await fail(Agent(FunctionModel(reply), store=store, middleware=[count]), AuthError)
    assert not (await store.read("t"))[0].leased
