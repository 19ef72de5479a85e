import copy
import pickle
import threading

import anyio
import pytest

from enfold import (
    AssistantMessage,
    AuthError,
    MiddlewareError,
    Run,
    TextDelta,
    Usage,
    UserMessage,
    tool,
)
from enfold_middleware import PII, BlockedError, Moderation, When
from support.agents import call, scripted, streamed, texts
from support.http_server import CUT, Answer, Server

pytestmark = pytest.mark.anyio

NOTICE = "This content was withheld by moderation (violence)."


async def classify(text):
    return ["violence"] if "nasty" in text else []


@tool
async def fetch(note: str = "") -> str:
    return "a nasty page"


async def test_flagged_input_ends_the_run_and_is_not_kept():
    agent = scripted("hello", middleware=[Moderation(classify)])
    events, result = await streamed(agent.stream("nasty", thread_id="t"))
    assert (result.output, events[0]) == (NOTICE, TextDelta(NOTICE))
    assert (result.status, result.stop_reason) == ("incomplete", "moderation")
    later = await agent.run("hi", thread_id="t")
    assert texts(later.messages) == [NOTICE, NOTICE, "hi", "hello"]


async def test_a_flagged_turn_that_a_client_sends_again_does_not_end_the_next():
    resent = [UserMessage("nasty"), AssistantMessage(NOTICE), UserMessage("hi")]
    result = await scripted("hello", middleware=[Moderation(classify)]).run(resent)
    assert texts(result.messages) == [NOTICE, NOTICE, "hi", "hello"]


@pytest.mark.parametrize(
    "reply",
    [
        AssistantMessage("some nasty words", [call("fetch")]),
        AssistantMessage("fine", reasoning="nasty"),
        AssistantMessage("", [call("fetch", note="nasty")]),
    ],
)
async def test_flagged_output_is_never_streamed_and_its_calls_do_not_run(reply):
    reply = reply.replace(usage=Usage(3, 4))
    agent = scripted(reply, tools=[fetch], middleware=[Moderation(classify)])
    events, result = await streamed(agent.stream("hi"))
    assert (texts(result.messages), result.usage) == (["hi", NOTICE], Usage(3, 4))
    assert result.stop_reason == "moderation"
    assert "nasty" not in repr([events, result])


@pytest.mark.parametrize("behavior", ["end", "replace"])
@pytest.mark.parametrize("options", [{}, {"check_output": False, "check_tool_results": True}])
async def test_a_flagged_direct_result_is_no_answer(behavior, options):
    guard = Moderation(classify, exit_behavior=behavior, **options)
    agent = scripted(call("fetch"), tools=[fetch.replace(return_direct=True)], middleware=[guard])
    result = await agent.run("hi")
    assert (result.output, result.stop_reason) == (NOTICE, "moderation")


async def test_a_flagged_result_ends_the_run_after_a_pause_too():
    async def wait(run: Run) -> str:
        return run.interrupt()

    guard = Moderation(classify, check_tool_results=True)
    agent = scripted([call("fetch"), call("wait", "2")], tools=[fetch, wait], middleware=[guard])
    [question] = (await agent.run("hi", thread_id="t")).interrupts
    assert (await agent.resume("t", {question.id: "ok"})).stop_reason == "moderation"


async def test_a_sync_classifier_is_held_to_the_timeout():
    released = threading.Event()
    with pytest.raises(BlockedError, match="TimeoutError"):
        await scripted(middleware=[Moderation(lambda _: released.wait(5), timeout=0.01)]).run("hi")
    released.set()


@pytest.mark.parametrize(("behavior", "answer"), [("end", NOTICE), ("replace", "went on")])
async def test_flagged_tool_results(behavior, answer):
    guard = Moderation(classify, check_tool_results=True, exit_behavior=behavior)
    agent = scripted([call("fetch"), call("fetch", "2")], "went on", tools=[fetch])
    result = await agent.run("hi", middleware=[guard])
    assert texts(result.messages) == ["hi", "", NOTICE, NOTICE, answer]


@pytest.mark.parametrize(("behavior", "output_type"), [("error", None), ("end", int)])
async def test_an_error_names_the_categories(behavior, output_type):
    guard = Moderation(classify, exit_behavior=behavior)
    agent = scripted(middleware=[guard], output_type=output_type)
    with pytest.raises(BlockedError, match="violence") as caught:
        await agent.run("nasty", thread_id="t")
    assert "nasty" not in str(caught.value)
    assert await agent.history("t") == []


@pytest.mark.parametrize(
    ("verdict", "output"),
    [(True, "flagged"), ("hate", "hate"), ({"a": True, "b": False}, "a"), (("a", "b"), "a, b"),
     (False, "ok"), (None, "ok"), ({"a": False}, "ok"), ([], "ok")],
)  # fmt: skip
async def test_verdicts(verdict, output):
    async def judge(text):
        return verdict

    guard = Moderation(judge, check_output=False, violation_message="{categories}")
    assert (await scripted("ok", middleware=[guard]).run("hi")).output == output


@pytest.mark.parametrize("verdict", [0.9, {"hate": 0.01}, (False, 0.1), {"categories": {"a": 0}}])
async def test_a_score_is_no_verdict_even_when_failing_open(verdict):
    with pytest.raises(MiddlewareError, match="threshold"):
        await scripted(middleware=[Moderation(lambda text: verdict, fail_open=True)]).run("hi")


async def test_a_sync_classifier_is_not_taken_for_an_outage():
    guard = Moderation(lambda text: ["violence"], fail_open=True)
    assert (await scripted(middleware=[guard]).run("hi")).output == NOTICE


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("strategy", ["redact", "reversible"])
@pytest.mark.parametrize("wrap", [lambda pii: pii, lambda pii: When(bool, pii)])
async def test_the_classifier_gets_no_pii_in_either_order(order, strategy, wrap):
    asked = []
    pii = PII("email", strategy=strategy, apply_to_output=True, apply_to_tool_results=True)
    guards = [wrap(pii), Moderation(asked.append, check_tool_results=True)][::order]
    page = tool("page")(lambda to: "c@example.com")
    agent = scripted(call("page", to="b@example.com"), "d@example.com", tools=[page])
    await agent.run("a@example.com", middleware=guards)
    assert len(asked) == 4
    assert all("EMAIL" in text and "@" not in text for text in asked)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_classifier_gets_nothing_that_pii_blocks_and_all_that_it_lets_pass(order):
    asked = []
    guards = [PII("email", strategy="block"), Moderation(asked.append)][::order]
    agent = scripted("b@example.com", middleware=guards)
    with pytest.raises(BlockedError):
        await agent.run("a@example.com")
    await agent.run("hi")
    assert [text for text in asked if "@" in text] == ["b@example.com"]


def test_a_notice_cannot_quote_the_content():
    with pytest.raises(ValueError, match="one field"):
        Moderation(classify, violation_message="{original_content}")


async def test_each_message_is_checked_once():
    asked = []

    async def judge(text):
        asked.append(text)

    agent = scripted(call("fetch"), "a", "b", tools=[fetch], middleware=[Moderation(judge)])
    for said in "12":
        await agent.run(said, thread_id="t")
    assert asked == ["1", "a", "2", "b"]


async def broken(text):
    raise ValueError(text)


async def stuck(text):
    await anyio.sleep_forever()


@pytest.mark.parametrize("classifier", [broken, stuck])
async def test_it_fails_closed_unless_told_otherwise(classifier, caplog):
    with pytest.raises(BlockedError, match="could not check the input") as caught:
        await scripted(middleware=[Moderation(classifier, timeout=0.01)]).run("private")
    assert caught.value.status == 503
    assert "fail_open" not in caught.value.reason
    guard = Moderation(classifier, timeout=0.01, fail_open=True)
    assert (await scripted("ok", middleware=[guard]).run("private")).output == "ok"
    assert "unchecked" in caplog.text
    assert "private" not in caplog.text + str(caught.value) + repr(caught.value.__context__)


async def test_the_endpoint(monkeypatch):
    def judge(seen):
        flagged = "nasty" in seen.json["input"]
        categories = {"violence": flagged, "hate": False, "illicit": None}
        return Answer({"results": [{"flagged": flagged, "categories": categories}]})

    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-server")
    with Server() as server:
        server.answer(judge)
        guard = Moderation(base_url=f"{server.url}/v1/", api_key="key")
        assert (await scripted("nasty", middleware=[guard]).run("hi")).output == NOTICE
        await scripted(middleware=[Moderation(base_url=server.url)]).run("nasty")
    first, _, keyless = server.requests
    assert (first.path, first.headers["authorization"]) == ("/v1/moderations", "Bearer key")
    assert first.json == {"model": "omni-moderation-latest", "input": "hi"}
    assert "authorization" not in keyless.headers


@pytest.mark.parametrize(
    "answer", [Answer({}, 500), Answer(b"<html>"), {"results": []}, {"results": [{}]}, CUT]
)
async def test_a_failing_endpoint_lets_nothing_through(answer):
    with Server() as server:
        server.answer(answer)
        with pytest.raises(BlockedError, match="could not check"):
            await scripted(middleware=[Moderation(base_url=server.url)]).run("hi")


def test_a_missing_key_is_reported_at_once(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(AuthError, match="OPENAI_API_KEY"):
        Moderation()


async def test_a_key_from_the_environment_is_not_pickled(monkeypatch):
    with Server() as server:
        server.answer(lambda seen: Answer({"results": [{"flagged": False}]}))
        monkeypatch.setattr("enfold_middleware.guards._openai._OPENAI", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "the-senders")
        pickled = pickle.dumps([Moderation(), Moderation(api_key="given")])
        assert b"the-senders" not in pickled
        monkeypatch.setenv("OPENAI_API_KEY", "own")
        for guard, key in zip(pickle.loads(pickled), ["own", "given"], strict=True):
            await scripted("ok", middleware=[guard]).run("hi")
            assert server.requests[-1].headers["authorization"] == f"Bearer {key}"


async def test_a_copy_with_the_key_needs_nothing_from_the_environment(monkeypatch):
    with Server() as server:
        server.answer(lambda seen: Answer({"results": [{"flagged": False}]}))
        monkeypatch.setattr("enfold_middleware.guards._openai._OPENAI", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
        found, given = Moderation(), pickle.dumps(Moderation(api_key="key"))
        monkeypatch.delenv("OPENAI_API_KEY")
        monkeypatch.delenv("OPENAI_ORG_ID")
        for guard in copy.deepcopy(found), pickle.loads(given):
            await scripted("ok", middleware=[guard]).run("hi")
            sent = server.requests[-1].headers
            assert (sent["authorization"], sent["openai-organization"]) == ("Bearer key", "org-1")


async def test_only_openai_is_told_the_organization_and_project(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    with Server() as server:
        server.answer(lambda seen: Answer({"results": [{"flagged": False}]}))
        monkeypatch.setattr("enfold_middleware.guards._openai._OPENAI", server.url)
        for guard in Moderation(api_key="key"), Moderation(base_url=server.url):
            await scripted("ok", middleware=[guard]).run("hi")
    own, other = server.requests[0].headers, server.requests[-1].headers
    assert (own["openai-organization"], own["openai-project"]) == ("org-1", "proj-1")
    assert "openai-organization" not in other
