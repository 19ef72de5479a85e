"""The openai SDK, against a real server."""

from contextlib import ExitStack

import openai
import pytest

from enfold import Agent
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
    with pytest.raises(openai.UnprocessableEntityError, match="its own tools"):
        chat(client, "x", tools=[{"type": "function", "function": {"name": "f"}}])


def test_the_key_is_the_token(connect, agent):
    client = connect(create_app(agent, token="sesame"), "", key="sesame")
    assert chat(client, "x").choices[0].message.content == "1: x"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="other"), "x")
