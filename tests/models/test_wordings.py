"""Errors and stop reasons as providers word them, in public reports and in the SDKs' types."""

import json
from typing import get_args

import pytest

import enfold
from enfold import ModelRequest, UserMessage
from enfold.models._common.failures import error_from_body
from support.wire import Chunks, converse_shape, model_for, reply

pytestmark = pytest.mark.anyio

OVERFLOWS = """
Unable to submit request because the input token count is 32825 but model only supports up to 32768.
Input length 877338 exceeds the maximum allowed input length of 639968 tokens
Input length (265330) exceeds model's maximum context length (262144).
The input (400013 tokens) is longer than the model's context length (262144 tokens).
The decoder prompt (length 5000) is longer than the maximum model length of 4096.
Invalid request: Your request exceeded model token limit: 262144 (requested: 269030)
invalid params, context window exceeds limit (2013)
prompt token count of 131835 exceeds the limit of 128000
Prompt exceeds max length
Prompt 超长
上下文长度超过模型限制
Total tokens of image and text exceed max message tokens.
litellm.ContextWindowExceededError: Context Window exceeded for given call.
Prompt has 9000 tokens, but the configured context size is 8192 tokens
The number of tokens to keep from the initial prompt is greater than the context length
Cannot truncate prompt with n_keep: 5000 >= n_ctx: 4096
Input validation error: `inputs` must have less than 4096 tokens. Given: 5000
input length and `max_tokens` exceed context limit: 190000 + 16384 > 200000
length of prompt_tokens (40000) exceeds max_seq_len (32768)
too many tokens: total number of tokens in the prompt cannot exceed 4081
total message size 5943865 exceeds limit 2097152
"""
NOT_OVERFLOWS = """
max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens
Range of max_tokens should be [1, 8192]
`max_tokens` must be at most `8192`, the maximum value is less than the `context_window`
Invalid 'tools': array too long. Expected an array with maximum length 128.
Thinking mode does not support this tool_choice
Unknown field 'overdue' in the schema of the function 'list_invoices'
"""


def body(message="", **fields):
    return {"error": {"message": message, **fields}}


def kind(status, data):
    return type(error_from_body(json.dumps(data).encode(), status)).__name__


@pytest.mark.parametrize("status", [400, 500, None])
def test_overflows(status):
    lines = OVERFLOWS.strip().splitlines()
    assert [line for line in lines if kind(status, body(line)) != "ContextOverflowError"] == []


def test_other_limits_are_no_overflow():
    lines = NOT_OVERFLOWS.strip().splitlines()
    assert [line for line in lines if kind(400, body(line)) != "BadRequestError"] == []


PER_DAY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}]
PER_MINUTE = [{"violations": [{"quotaId": "GenerateRequestsPerMinutePerProjectPerModel"}]}]
SORTED = {
    "QuotaError": [
        (429, body("Insufficient balance or no resource package. Please recharge.", code="1113")),
        (429, body("余额不足或无可用资源包,请充值。")),
        (500, body("insufficient balance (1008)", type="api_error")),
        (401, body("Insufficient balance. Manage your billing here.")),
        (403, body("Your account balance is insufficient.", code="insufficient_user_quota")),
        (403, body(code="AccountOverdueError")),
        (429, body("Your account is suspended", type="exceeded_current_quota_error")),
        (429, {"type": "usage_limit_reached", "message": "The usage limit has been reached"}),
        (429, {"error": "Your team has either used all available credits or reached its limit."}),
        (429, [body("Quota exceeded for metric: free_tier_requests, limit: 0, model: gemini")]),
        (429, [body("You exceeded your current quota", details=PER_DAY)]),
        (400, body("ExceededBudget: Budget has been exceeded! Current cost: 5.1")),
    ],
    "RateLimitError": [
        (429, body("High concurrency usage of this API, please reduce concurrency", code="1302")),
        (429, body("Tokens per minute limit exceeded - too many tokens processed.")),
        (429, body("Quota exceeded, limit: 16000. Please retry in 37s.", details=PER_MINUTE)),
        (429, body("Rate limit reached. Upgrade at https://console.groq.com/settings/billing")),
        (None, {"error_code": 18, "error_msg": "Open api qps rate limit reached"}),
    ],
    "BadRequestError": [
        (500, body("Jinja Exception: conversation roles must alternate", type="server_error")),
        (500, body("tools param requires --jinja flag", code=500)),
        (500, body("image input is not supported - hint: you may need to provide the mmproj")),
        (500, {"error": "model requires more system memory (5.3 GiB) than is available"}),
    ],
    "RefusalError": [
        (400, body("Content Exists Risk")),
        (400, body("系统检测到输入或生成内容可能包含不安全或敏感内容", code="1301")),
        (400, body(code="InputTextSensitiveContentDetected")),
        (500, body("output new_sensitive (1027)")),
    ],
    "AuthError": [(400, {"code": "invalid-argument", "error": "Incorrect API key provided"})],
    "ServerError": [(503, body("Loading model")), (500, body("llama runner has terminated"))],
}


@pytest.mark.parametrize("expected", SORTED)
def test_reported_errors_are_sorted(expected):
    assert [case for case in SORTED[expected] if kind(*case) != expected] == []


def test_only_a_servers_own_trouble_is_retried_among_the_codes_of_a_failed_response():
    from openai.types.responses import ResponseError

    codes = get_args(ResponseError.model_fields["code"].annotation)
    retried = {code for code in codes if error_from_body({"code": code, "message": "No"}).retryable}
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


async def outcome(api, data, status=200, url="http://127.0.0.1:1"):
    model = model_for(api, url)
    run = Chunks([json.dumps(data).encode()], {"content-type": "application/json"}, status)
    try:
        message = await model.generate(ModelRequest(run, model, [UserMessage("Hi")]), None)
    except enfold.ModelError as error:
        return type(error).__name__
    return message.finish_reason


async def test_a_word_can_mean_something_else_at_one_host():
    """Nothing is sent: `Chunks` stands in for the connection."""
    quota, zhipu = body(code="insufficient_quota"), body("...", code="1304")
    for data, url, expected in [
        (quota, "https://api.openai.com/v1", "QuotaError"),
        (quota, "https://dashscope.aliyuncs.com/compatible-mode/v1", "RateLimitError"),
        (quota, "https://api.scaleway.ai/v1", "RateLimitError"),
        (zhipu, "https://open.bigmodel.cn/api/paas/v4", "QuotaError"),
        (zhipu, "http://localhost:1", "RateLimitError"),
    ]:
        assert await outcome("openai-chat", data, 429, url) == expected, url


async def test_errors_in_a_200_that_are_not_under_error():
    def minimax(code, text):
        return {"choices": None, "base_resp": {"status_code": code, "status_msg": text}}

    for data, expected in [
        (minimax(1008, "insufficient balance"), "QuotaError"),
        (minimax(1002, "rate limit exceeded(RPM)"), "RateLimitError"),
        (minimax(2013, "invalid params, tool result's tool id not found"), "BadRequestError"),
        (minimax(0, "") | reply("openai-chat", "Fine."), "stop"),
        ({"code": 401, "msg": "token expired", "success": False}, "AuthError"),
    ]:
        assert await outcome("openai-chat", data) == expected, data


MEANINGS = {
    "stop": "stop end_turn stop_sequence tool_use tool_calls function_call eos_token end COMPLETE",
    "length": "length max_tokens model_context_window_exceeded model_length",
    "paused": "pause_turn compaction",
    "RefusalError": "refusal content_filter content_filtered guardrail_intervened sensitive SPII",
    "ServerError": "server_timeout network_error",
    "BadReplyError": "schema_enforcement_failed malformed_model_output malformed_tool_use abort "
    "repetition OTHER something_new",
}
MEANING = {reason: meaning for meaning, text in MEANINGS.items() for reason in text.split()}


def test_every_stop_reason_of_the_sdks_has_a_meaning():
    from anthropic.types.beta import BetaStopReason
    from openai.types.chat.chat_completion import Choice

    converse = converse_shape("output").members["stopReason"].enum
    chat = get_args(Choice.model_fields["finish_reason"].annotation)
    assert {*get_args(BetaStopReason), *chat, *converse} <= MEANING.keys()


@pytest.mark.parametrize("api", ["openai-chat", "anthropic", "bedrock"])
async def test_stop_reasons(api):
    for reason, meaning in MEANING.items():
        data = reply(api, "Some text") | {"stop_reason": reason, "stopReason": reason}
        for choice in data.get("choices", ()):
            choice["finish_reason"] = reason
        assert await outcome(api, data) == meaning, reason


async def test_only_a_completed_response_is_a_whole_one():
    from openai.types.responses import ResponseStatus

    for status in (*get_args(ResponseStatus), "something_new"):
        got = await outcome(
            "openai-responses", reply("openai-responses", "Hm") | {"status": status}
        )
        assert (got == "stop") is (status == "completed"), status


async def test_a_gateways_normal_reason_does_not_hide_the_providers():
    data = reply("openai-chat", "Hm")
    for native, expected in [("MALFORMED_FUNCTION_CALL", "BadReplyError"), ("its_own", "stop")]:
        data["choices"][0]["native_finish_reason"] = native
        assert await outcome("openai-chat", data) == expected
