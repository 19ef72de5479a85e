"""The openai SDK, against a real server."""

from contextlib import ExitStack

import openai
import pytest

from enfold import Agent, AssistantMessage, RejectedError, ToolCall
from enfold.serve import create_app
from enfold.testing import ScriptedModel


@pytest.fixture
def connect(serve):
    with ExitStack() as stack:

        def client(served, *path, key="none", **options):
            url = f"{str(serve(served, *path, **options).base_url).rstrip('/')}/v1"
            return stack.enter_context(openai.OpenAI(base_url=url, api_key=key))

        yield client


def chat(client, *texts, **options):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return client.chat.completions.create(model="agent", messages=messages, **options)


def test_completions_and_streams(connect, agent, both_servers):
    client = connect(agent)
    assert [model.id for model in client.models.list()] == ["agent"]
    done = chat(client, "weather", temperature=0)
    openai.types.chat.ChatCompletion.model_validate(done.to_dict())
    assert (done.choices[0].message.content, done.usage.total_tokens) == (
        "Result: Rain in Oslo",
        26,
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": "weather"}]}]
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=messages, stream_options=usage) as s:
        final = s.get_final_completion()
    assert final.choices[0].message.content == "Result: Rain in Oslo"
    assert (final.choices[0].finish_reason, final.usage.prompt_tokens) == ("stop", 20)


def test_on_a_thread_only_the_new_messages_count(connect, agent):
    client, thread = connect(agent), {"extra_headers": {"x-thread-id": "t"}}
    assert chat(client, "a", **thread).choices[0].message.content == "1: a"
    assert chat(client, "a", "1: a", "b", **thread).choices[0].message.content == "3: b"
    paused = chat(client, "pay", **thread)
    assert "Paused" in paused.choices[0].message.content
    assert paused.interrupts[0]["payload"]["tool"] == "pay"


def test_a_failure_is_raised_and_not_retried(connect, both_servers):
    model = ScriptedModel([RuntimeError("secret")] * 9)
    client = connect(Agent(model))
    with pytest.raises(openai.InternalServerError) as failed:
        chat(client, "x")
    assert (len(model.requests), failed.value.body["message"]) == (1, "Internal Server Error")
    with pytest.raises(openai.APIError, match=r"^Internal Server Error$"):
        [*chat(client, "x", stream=True)]


def test_refusals(connect, agent):
    client = connect(agent)
    with pytest.raises(openai.UnprocessableEntityError, match="--allow system_messages"):
        client.chat.completions.create(model="m", messages=[{"role": "system", "content": "x"}])
    tools = [{"type": "function", "function": {"name": "f"}}]
    for choice in "required", tools[0]:
        with pytest.raises(openai.UnprocessableEntityError, match="its own tools"):
            chat(client, "x", tools=tools, tool_choice=choice)
    for extra in {}, {"tool_choice": "auto"}:
        assert chat(client, "x", tools=tools, **extra).choices[0].message.content == "1: x"


def test_the_key_is_the_token(connect, agent):
    client = connect(create_app(agent, token="sesame"), "", key="sesame")
    assert chat(client, "x").choices[0].message.content == "1: x"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="other"), "x")


@pytest.mark.parametrize(
    ("reason", "finish"),
    [("length", "length"), ("limit", "length"), ("moderation", "content_filter")],
)
def test_an_incomplete_answer_has_its_finish_reason(connect, both_servers, reason, finish):
    client = connect(Agent(ScriptedModel([AssistantMessage("Take 2", finish_reason=reason)] * 2)))
    whole, last = chat(client, "x"), [*chat(client, "x", stream=True)][-1]
    assert whole.choices[0].message.content == "Take 2"
    for end in whole, last:
        assert (end.choices[0].finish_reason, end.stop_reason) == (finish, reason)


def slow_down():
    return RejectedError("Slow down.", status=429, retry_after=0)


@pytest.mark.parametrize("status", [403, 408, 409])
def test_a_block_is_not_retried(connect, status):
    model = ScriptedModel([RejectedError("Blocked.", status=status), "Hello."])
    with pytest.raises(openai.APIStatusError, match="Blocked") as failed:
        chat(connect(Agent(model)), "x")
    assert (failed.value.status_code, len(model.requests)) == (status, 1)


@pytest.mark.parametrize("headers", [{}, {"x-thread-id": "t"}])
def test_a_rate_limit_is_retried_with_the_message_once(connect, headers):
    model = ScriptedModel([slow_down(), "Hello."])
    done = chat(connect(Agent(model)), "x", extra_headers=headers)
    assert (done.choices[0].message.content, len(model.requests[-1].messages)) == ("Hello.", 1)


def test_a_rate_limit_is_not_retried_if_that_would_repeat_a_tool(connect, agent):
    model = ScriptedModel([ToolCall("1", "weather", {"city": "Oslo"}), slow_down(), "Hello."])
    with pytest.raises(openai.RateLimitError):
        chat(connect(agent.replace(model=model)), "x")
    assert len(model.requests) == 2
