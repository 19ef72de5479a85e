"""The official SDKs can use the simulated batch APIs, and would send what `BatchModel` sends."""

import json
import time
from collections.abc import Iterator

import anthropic
import openai
import pytest
from anthropic.types.messages import MessageBatchIndividualResponse
from anthropic.types.messages.batch_create_params import BatchCreateParams as MessageBatchParams
from openai.types import BatchCreateParams
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

from enfold.models._batch.api import BatchAPI
from enfold.testing import SimulatedProvider
from support.provider_batches import batch_model, outputs, ticket_agent

# With this, the SDKs check each reply against their types.
STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
ASK = [{"role": "user", "content": "hi"}]
ENDPOINTS = {
    "/v1/chat/completions": ({"messages": ASK}, ChatCompletion),
    "/v1/responses": ({"input": "hi"}, Response),
}


def openai_client(provider):
    return openai.OpenAI(base_url=provider.url, **STRICT)


def anthropic_client(provider):
    return anthropic.Anthropic(base_url=provider.url.removesuffix("/v1"), **STRICT)


def create_openai(client, ids, url="/v1/chat/completions"):
    line = {"method": "POST", "url": url, "body": {"model": "m", **ENDPOINTS[url][0]}}
    data = "".join(json.dumps({"custom_id": id, **line}) + "\n" for id in ids).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=url, completion_window="24h", metadata={"a": "b"}
    )


def create_anthropic(client, ids):
    params = {"model": "m", "max_tokens": 9, "messages": ASK}
    return client.messages.batches.create(
        requests=[{"custom_id": i, "params": params} for i in ids]
    )


def lines_of(client, file):
    return [*map(json.loads, client.files.content(file).content.splitlines())]


@pytest.mark.parametrize("url", ENDPOINTS)
def test_openai_results_errors_and_expiry(url):
    provider = SimulatedProvider(faults=[None, "refusal", 500, "stall"], batch_expiry=0.01)
    with provider, openai_client(provider) as client:
        created = create_openai(client, "abcd", url)
        assert (created.status, created.metadata) == ("validating", {"a": "b"})
        time.sleep(0.02)
        batch = client.batches.retrieve(created.id)
        good, bad = lines_of(client, batch.output_file_id), lines_of(client, batch.error_file_id)
    assert batch.status == "expired"
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 2, "failed": 2}
    assert [line["custom_id"] for line in good + bad] == [*"badc"]
    for line in good:
        ENDPOINTS[url][1].model_validate(line["response"]["body"])
    assert (bad[0]["error"]["code"], bad[1]["response"]["status_code"]) == ("batch_expired", 500)


def test_openai_validation_queue_cancelling_and_pages():
    with SimulatedProvider(batch_seconds=999, batch_queue=3) as provider:
        with openai_client(provider) as client:
            ids = [create_openai(client, ids).id for ids in ("ab", "aa", "cd")]
            assert client.batches.cancel(ids[0]).status == "cancelling"
            full, invalid, cancelled = client.batches.list(limit=2)
            with pytest.raises(openai.NotFoundError):
                client.batches.retrieve("batch_0")
        assert provider.stats().batched == 0
    assert [batch.id for batch in (cancelled, invalid, full)] == ids
    assert [batch.status for batch in (cancelled, invalid, full)] == ["cancelled", *["failed"] * 2]
    assert (invalid.errors.data[0].code, invalid.errors.data[0].line) == ("duplicate_custom_id", 2)
    assert full.errors.data[0].code == "token_limit_exceeded"


def test_anthropic_results_errors_and_expiry():
    provider = SimulatedProvider(faults=[None, "refusal", 529, "stall"], batch_expiry=0.01)
    with provider, anthropic_client(provider) as client:
        created = create_anthropic(client, "abcd")
        assert (created.processing_status, created.request_counts.processing) == ("in_progress", 4)
        time.sleep(0.02)
        counts = client.messages.batches.retrieve(created.id).request_counts
        lines = [line.to_dict() for line in client.messages.batches.results(created.id)]
    d, c, b, a = (MessageBatchIndividualResponse.model_validate(line).result for line in lines)
    assert (counts.succeeded, counts.errored, counts.expired) == (2, 1, 1)
    assert (a.message.content[0].text, b.message.stop_reason) == ("hi", "refusal")
    assert (c.error.error.type, d.type) == ("overloaded_error", "expired")


def test_anthropic_validation_queue_cancelling_and_pages():
    provider = SimulatedProvider(batch_seconds=999, batch_queue=3)
    with provider, anthropic_client(provider) as client:
        batches = client.messages.batches
        ids = [create_anthropic(client, id).id for id in "abc"]
        for bad in "aa", ["a b"], "":
            with pytest.raises(anthropic.BadRequestError):
                create_anthropic(client, bad)
        with pytest.raises(anthropic.RateLimitError):
            create_anthropic(client, "d")
        assert batches.cancel(ids[0]).processing_status == "canceling"
        assert [batch.id for batch in batches.list(limit=2)] == ids[::-1]
        assert [line.result.type for line in batches.results(ids[0])] == ["canceled"]


def assert_is(kind, value):
    """Validation drops the fields that a type lacks, so what is left must be all that was sent."""
    adapter = TypeAdapter(kind)  # It must outlive the iterators, which validate as they are read.
    assert unrolled(adapter.validate_python(value)) == value


def unrolled(value):
    if isinstance(value, dict):
        return {key: unrolled(item) for key, item in value.items()}
    return [*map(unrolled, value)] if isinstance(value, list | Iterator) else value


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
@pytest.mark.parametrize(
    "api",
    ["chat", *(pytest.param(api, marks=pytest.mark.slow) for api in ("responses", "anthropic"))],
)
async def test_our_requests_fit_the_types_of_the_sdks(api, tmp_path, monkeypatch):
    create, sent = BatchAPI.create, []

    def noting(self, prepared):
        sent.append(json.loads(prepared))
        return create(self, prepared)

    monkeypatch.setattr(BatchAPI, "create", noting)
    async with SimulatedProvider() as provider:
        model = batch_model(api, provider.url, tmp_path)
        await outputs(ticket_agent(model, tmp_path, system_prompt="Help."), ["hi"])
        assert len(sent) == 2
        for body in sent:
            if api == "anthropic":
                assert_is(MessageBatchParams, body)
                continue
            assert_is(BatchCreateParams, body)
            with openai_client(provider) as client:
                [line] = lines_of(client, body["input_file_id"])
            is_chat = api == "chat"
            kind = (
                CompletionCreateParamsNonStreaming if is_chat else ResponseCreateParamsNonStreaming
            )
            assert_is(kind, line["body"])
