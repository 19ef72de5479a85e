"""What the providers' SDKs read from the environment, and keys that expire."""

import itertools
import threading

import anyio
import pytest

from enfold import AuthError, TransportError
from enfold.models import OpenAIChat, resolve_model
from support.http_server import Answer
from support.wire import KEY, model_for, reply

pytestmark = pytest.mark.anyio

CREDENTIALS = {"authorization", "api-key", "x-api-key", "openai-organization", "openai-project"}


def credentials(seen):
    return {name: value for name, value in seen.headers.items() if name in CREDENTIALS}


@pytest.mark.parametrize(
    ("name", "variables", "headers"),
    [
        (
            "openai:m",
            {"OPENAI_ORG_ID": "org-1", "OPENAI_PROJECT_ID": "proj_1\n"},
            {"openai-organization": "org-1", "openai-project": "proj_1"},
        ),
        ("openai:m", {"OPENAI_ORG_ID": ""}, {}),
        ("groq:m", {"OPENAI_ORG_ID": "org-1"}, {}),
        ("anthropic:m", {"ANTHROPIC_AUTH_TOKEN": "t"}, {"authorization": "Bearer t"}),
        (
            "anthropic:m",
            {"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_API_KEY": "k"},
            {"x-api-key": "k"},
        ),
        (
            "azure:m",
            {"AZURE_OPENAI_AD_TOKEN": "t", "AZURE_OPENAI_API_KEY": "k"},
            {"authorization": "Bearer t"},
        ),
    ],
)
async def test_the_sdks_variables(server, monkeypatch, name, variables, headers):
    for address in ("OPENAI_BASE_URL", "GROQ_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(address, server.url)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    server.answer(reply("anthropic" if "anthropic" in name else "openai-chat", "Fine."))
    await resolve_model(name).ask("Hi")
    assert credentials(server.requests[0]) == headers


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
async def test_they_do_not_go_to_another_server(server, monkeypatch, api):
    for variable in ("OPENAI_ORG_ID", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN"):
        monkeypatch.setenv(variable, KEY)
    server.answer(reply(api, "Fine."))
    await model_for(api, server.url, api_key=None).ask("Hi")
    assert credentials(server.requests[0]) == {}


async def test_a_given_key_goes_before_a_token_in_the_environment(server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "t")
    server.answer(reply("openai-chat", "Fine."))
    await OpenAIChat("m", provider="azure", base_url=server.url, api_key=KEY).ask("Hi")
    assert credentials(server.requests[0]) == {"api-key": KEY}


async def test_a_function_is_asked_for_each_request_and_its_token_is_masked(api, server):
    numbers = itertools.count()

    async def token():
        return f"token-{next(numbers)}"

    server.answer(reply(api, "Fine."), Answer({"error": "token-1 has expired"}, 401))
    model = model_for(api, server.url, api_key=token)
    await model.ask("Hi")
    with pytest.raises(AuthError, match=r"\*\*\* has expired"):
        await model.ask("Hi")
    expected = [{"authorization": f"Bearer token-{n}"} for n in range(2)]
    assert [*map(credentials, server.requests)] == expected


async def test_a_plain_function_does_not_run_on_the_loop(server):
    server.answer(reply("openai-chat", "Fine."))
    model = model_for("openai-chat", server.url, api_key=lambda: str(threading.get_ident()))
    await model.ask("Hi")
    assert int(server.requests[0].headers["authorization"].split()[1]) != threading.get_ident()


async def fails():
    raise OSError(f"Could not refresh {KEY}")


@pytest.mark.parametrize(
    ("function", "kind", "hint"),
    [
        (fails, AuthError, "OSError"),
        (lambda: "", AuthError, "returned no key"),
        (lambda: 5, AuthError, "TypeError"),
        (anyio.sleep_forever, TransportError, "did not return within"),
    ],
)
async def test_a_function_that_gives_no_key(server, function, kind, hint):
    timeout = 0.01 if kind is TransportError else 60
    with pytest.raises(kind, match=hint) as caught:
        await model_for("openai-chat", server.url, api_key=function, timeout=timeout).ask("Hi")
    assert KEY not in str(caught.value) and not server.requests
