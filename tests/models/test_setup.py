"""Names, addresses and keys."""

import copy
import pickle
import subprocess
import sys

import pytest

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    MissingExtraError,
    RateLimitError,
    before_model,
)
from enfold.models import (
    Anthropic,
    Bedrock,
    OpenAIChat,
    OpenAIResponses,
    post_json,
    resolve_model,
)
from enfold.models._profiles import addresses
from support.http_server import Answer
from support.wire import KEY, model_for, reply

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("prefix", sorted(addresses().keys() - {"azure"}))
async def test_each_prefix_has_its_key_and_address(server, monkeypatch, prefix):
    model = resolve_model(f"{prefix}:m")
    assert model.base_url == addresses()[prefix]
    monkeypatch.setenv(f"{prefix.upper()}_BASE_URL", f"{server.url}/v1/")
    monkeypatch.setenv(model.traits.key_variables[0], f"{KEY}\n")
    server.answer(reply("openai-chat", "Fine."))
    assert (await Agent(f"{prefix}:qwen3:0.6b").run("Hi")).output == "Fine."
    [seen] = server.requests
    assert (seen.path, seen.json["model"]) == ("/v1/chat/completions", "qwen3:0.6b")
    assert seen.headers["authorization"] == f"Bearer {KEY}"


def test_models_that_refuse_tools_in_chat_get_responses(monkeypatch):
    names = ["openai:gpt-5.2", "openai:gpt-5.6-sol", "openai:gpt-6-astra", "groq:gpt-6"]
    kinds = [type(resolve_model(name)) for name in names]
    assert kinds == [OpenAIChat, OpenAIResponses, OpenAIResponses, OpenAIChat]
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:8080/v1")  # it may serve only Chat
    assert type(resolve_model("openai:gpt-5.6")) is OpenAIChat


@pytest.mark.parametrize(
    ("name", "api", "address", "variable", "path", "header"),
    [
        (
            "anthropic:m",
            "anthropic",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_API_KEY",
            "/v1/messages",
            "x-api-key",
        ),
        (
            "openai-responses:m",
            "openai-responses",
            "OPENAI_BASE_URL",
            "OPENAI_API_KEY",
            "/responses",
            "authorization",
        ),
        (
            "azure:m",
            "openai-chat",
            "AZURE_OPENAI_ENDPOINT",
            "AZURE_OPENAI_API_KEY",
            "/openai/v1/chat/completions",
            "api-key",
        ),
        (
            "azure-responses:m",
            "openai-responses",
            "AZURE_OPENAI_ENDPOINT",
            "AZURE_OPENAI_API_KEY",
            "/openai/v1/responses",
            "api-key",
        ),
        (
            "bedrock:a/b:0",
            "bedrock",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            "AWS_BEARER_TOKEN_BEDROCK",
            "/model/a%2Fb%3A0/converse",
            "authorization",
        ),
    ],
)
async def test_the_other_names(server, monkeypatch, name, api, address, variable, path, header):
    monkeypatch.setenv(address, server.url)
    model = resolve_model(name)
    monkeypatch.setenv(variable, KEY)  # after the model was made, as load_dotenv() often is
    server.answer(reply(api, "Fine."))
    await model.ask("Hi")
    [seen] = server.requests
    assert seen.path == path
    assert [name for name, value in seen.headers.items() if KEY in value] == [header]


async def test_azures_deployment_url(server):
    server.answer(reply("openai-chat", "Fine."))
    url = f"{server.url}/openai/deployments/d?api-version=2024-10-21"
    await OpenAIChat("d", base_url=url, api_key=KEY).ask("Hi")
    [seen] = server.requests
    assert seen.path == "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    assert seen.headers["api-key"] == KEY
    model = OpenAIResponses("d", base_url="https://mine.openai.azure.com/")
    assert (model.id, model.base_url) == ("azure:d", "https://mine.openai.azure.com/openai/v1")


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_providers_key_does_not_go_to_another_server(api, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server.answer(reply(api, "Fine."))
    await model_for(api, server.url, api_key=None, headers={"X-Team": "a"}).ask("Hi")
    assert KEY not in str(server.requests[0].headers)
    assert server.requests[0].headers["x-team"] == "a"


async def test_a_missing_key_names_its_variable(server):
    model = OpenAIChat("m", provider="groq", base_url=server.url.replace("http", "https"))
    with pytest.raises(AuthError, match="GROQ_API_KEY"):
        await model.ask("Hi")
    assert server.connections == 0


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: resolve_model("gpt-5.5"), "PROVIDER:NAME"),
        (lambda: resolve_model("opnai:gpt-5.5"), "openai, "),
        (lambda: resolve_model("openai:"), "PROVIDER:NAME"),
        (lambda: resolve_model(print), "FunctionModel"),
        (lambda: resolve_model("azure:d"), "AZURE_OPENAI_ENDPOINT"),
        (lambda: resolve_model("bedrock:m"), "AWS_REGION"),
        (lambda: OpenAIChat("m", base_url="localhost:8080"), "scheme"),
        (lambda: OpenAIChat("m", base_url=f"http://me:{KEY}@localhost"), "api_key="),
        (lambda: OpenAIChat("m", api_key=f"{KEY}\nx: y"), "line break"),
        (lambda: OpenAIChat("m", headers={"x": f"{KEY}\r\ny: z"}), "one line"),
        (lambda: Anthropic("m", timeout=0), "above zero"),
        (lambda: Anthropic("m", stream=True), "not a setting"),
        (lambda: Anthropic("m", max_retries=2), "ModelRetry"),
    ],
)
def test_bad_arguments_name_the_remedy(make, hint):
    with pytest.raises((ValueError, TypeError), match=hint) as caught:
        make()
    assert KEY not in str(caught.value)


async def test_a_used_model_pickles(api, server):
    server.answer(reply(api, "Fine."))
    model = model_for(api, server.url, temperature=0.5)
    await model.ask("Hi")
    await pickle.loads(pickle.dumps(model)).ask("Hi")
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("openai:m", "OPENAI_API_KEY"),
        ("anthropic:m", "ANTHROPIC_AUTH_TOKEN"),
        ("bedrock:m", "AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
async def test_a_key_from_the_environment_is_not_pickled(monkeypatch, name, variable):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv(variable, "the-senders")
    pickled = pickle.dumps(model := resolve_model(name))
    assert b"the-senders" not in pickled
    monkeypatch.setenv(variable, "the-receivers")
    for one, key in (pickle.loads(pickled), "the-receivers"), (copy.deepcopy(model), "the-senders"):
        assert (await one.headers_for(one.base_url, b""))["authorization"] == f"Bearer {key}"


async def test_bedrock_signs_what_it_sends(server, monkeypatch):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    model = Bedrock("us.amazon.nova-lite-v1:0", base_url=server.url, region="eu-west-1")
    with pytest.raises(AuthError, match="AWS_BEARER_TOKEN_BEDROCK"):
        await model.ask("Hi")
    made_up = {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret", "SESSION_TOKEN": "token"}
    for name, value in made_up.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.answer(reply("bedrock", "Fine."))
    await model.ask("Hi")
    assert b"secret" not in pickle.dumps(model)

    [seen] = server.requests
    signed = seen.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    headers = {name: seen.headers[name] for name in signed}
    received = AWSRequest("POST", server.url + seen.path, headers, seen.data)
    received.context["timestamp"] = seen.headers["x-amz-date"]
    auth = SigV4Auth(Credentials(*made_up.values()), "bedrock", "eu-west-1")
    text = auth.string_to_sign(received, auth.canonical_request(received))
    assert seen.headers["authorization"].endswith(auth.signature(text, received))
    assert headers["x-amz-security-token"] == "token"


async def test_signing_without_botocore_gives_the_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(MissingExtraError, match=r"\[bedrock\]"):
        await Bedrock("m", base_url=server.url, region="eu-west-1").ask("Hi")


async def test_post_json_shares_the_runs_connection(server):
    verdicts = []

    @before_model
    async def moderate(state, run):
        verdicts.append(
            await post_json(run, f"{server.url}/moderations", {"input": 1}, api_key=KEY)
        )

    agent = Agent(model_for("openai-chat", server.url), middleware=[moderate])
    server.answer({"flagged": False}, reply("openai-chat", "Fine."))
    await agent.run("Hi")
    assert (verdicts, server.connections) == ([{"flagged": False}], 1)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    server.answer(Answer({"error": f"Slow down, {KEY}"}, 429, {"retry-after": "3"}))
    with pytest.raises(RateLimitError, match=r"Slow down, \*\*\*") as caught:
        await agent.run("Hi")
    assert caught.value.retry_after == 3


async def test_post_json_keeps_a_final_slash_and_refuses_what_is_not_json(server):
    @before_model
    async def post(state, run):
        await post_json(run, f"{server.url}/check/", {})
        await post_json(run, server.url, {"input": object()})

    server.answer({})
    with pytest.raises(BadRequestError, match="cannot be written as JSON"):
        await Agent(model_for("openai-chat", server.url), middleware=[post]).run("Hi")
    assert [seen.path for seen in server.requests] == ["/check/"]


def test_nothing_heavy_is_imported_before_the_first_call():
    code = """
import sys, enfold
assert "enfold.models._common.remote" not in sys.modules
enfold.Agent("openai:m"), enfold.Agent("anthropic:m"), enfold.Agent("local")
assert not {"aiohttp", "httpx2", "botocore", "langchain_core", "xllamacpp"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
