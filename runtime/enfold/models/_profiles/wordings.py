"""How providers word their errors and stop reasons, in lower case.

These hold for every server, because a gateway passes on the words of whichever provider is behind
it. A word that means something else at one provider belongs in that provider's profile.
"""

from __future__ import annotations

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# An error inside a 200 has no status of its own, but its type or code implies one.
STATUSES = {
    "validationexception": 400,
    "bad_request_error": 400,
    "badrequesterror": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "billing_error": 402,
    "permission_error": 403,
    "accessdeniedexception": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "resourcenotfoundexception": 404,
    "request_too_large": 413,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "resource_exhausted": 429,
    "slow_down": 429,
    "throttlingexception": 429,
    "too_many_requests": 429,
}
BAD_REQUEST_CODE = _any_of("^(invalid|unsupported)_", "(^|_)image(_|$)")  # the openai SDK's types

OVERFLOW = _any_of(
    r"context.?(length|window|size|limit).?(has been |is |was )?exceed",  # OpenAI, MiniMax, LiteLLM
    r"exceed(s|ed)?[ _](the |this |max |available |model's |model )*context",  # llama.cpp, Ollama
    r"maximum (allowed )?(context|prompt|input) length",  # vLLM, xAI, OpenRouter
    r"(longer|greater|larger) than the .{0,25}(context|model) (length|size|window)",  # SGLang, vLLM
    r"context (the )?overflow|loaded with context length|n_keep: \d+ ?>= ?n_ctx",  # LM Studio
    r"(prompt|input|messages?)( is| are)? too long",  # Anthropic, Bedrock, Z.ai
    r"(prompt|input|message)s?( length| token count| tokens?| characters)?( of)?( \(?\d+\)?)? "
    r"exceed(s|ed)? (the )?(model's |configured )?(max|limit)",  # Z.ai, Copilot, Gemini, Qianfan
    r"input token count is \d+ but",  # Vertex AI
    r"range of input length",  # DashScope
    r"exceeded model token limit",  # Kimi
    r"exceed max message tokens",  # Volcengine
    r"exceed(s|ed)? max_(seq_len|prompt_tokens|model_len|num_tokens)",  # SiliconFlow, TensorRT-LLM
    r"reduce the length of the messages",  # Groq, Cerebras
    r"too large for model with",  # Mistral
    r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI, Together
    r"but the configured context size is",  # DS4
    r"too many tokens: |too many input tokens",  # Cohere, Bedrock
    r"(prompt|输入|上下文|内容) ?(超长|过长|太长)",  # Zhipu
    r"(输入|上下文|token).{0,6}(长度|总数).{0,12}超",  # other Chinese providers
)
# Limits other than the window, which a request meets only by shrinking.
TOO_LARGE = _any_of(
    r"(request|payload|entity|body|image|img)( size| file|_file)?( is)?[ _]too[ _](large|big)",
    r"string too long|string_above_max_length|'(messages|input)': array too long",
    r"image (size |dimensions? )?exceeds? |image.{0,40}(must|should) be (below|less than|under)",
    r"too many images|too much media|too many total text bytes|(payload|request) size exceeds",
    r"more than \d+ documents|maximum document size|maximum of \d+ pdf pages",
    r"string value length.{0,20} exceeds the maximum",
    r"total message size \d+ exceeds|max bytes to request body",  # Kimi, DashScope
)
# A tool's description or a call's id can be too long as well, and no shorter history helps then.
NOT_CONTENT = _any_of(r"invalid '(?!(messages|input)\b)", r"invalid '[^']*(id|name)'")

QUOTA = _any_of(
    r"credit_balance_exhausted|billing_(hard_limit|not_active)",  # OpenAI
    r"(spend|spending|usage)[ _]limit[ _](has been )?(exceeded|reached)",  # OpenAI, Anthropic, Z.ai
    r"credit balance is too low|reached your specified .{0,20}usage limits",  # Anthropic
    r"insufficient.(account.|user.)?(balance|credit|fund)|balance is insufficient",  # Z.ai, MiniMax
    r"insufficient_user_quota|exceeded_current_quota",  # One API and its forks, Kimi
    r"arrearage|in arrears|accountoverdue|overdue (balance|payment)",  # DashScope, Volcengine
    r"free tier.{0,30}exhausted",  # DashScope
    r"used all available credits|doesn't have any credits",  # xAI
    r"credits (are )?(depleted|exhausted)|(exceeded|depleted) your monthly included",  # Gemini, HF
    r"limit: 0\b|doesn't have a free quota tier|quotaid': '\w*perday",  # Gemini
    r"budget has been exceeded|exceededbudget|budget_exceeded",  # LiteLLM
    r"key limit exceeded",  # OpenRouter
    r"servicequotaexceeded",  # Bedrock
    r"(weekly|monthly) limit exhausted",  # Z.ai
    r"余额不足|欠费|额度(不足|已用[尽完])|使用上限",  # Zhipu and others
)
# DashScope and Scaleway say "insufficient_quota" when they are only throttling.
QUOTA_MEANS_RATE = _any_of("dashscope|aliyun|alibabacloud|scaleway")
THROTTLED = _any_of(r"rate.?limit|too many requests|限流|(频率|并发数?)(过高|超)")

# These have to match a code, because a message may only be quoting the request.
REFUSAL_CODE = _any_of(
    r"content_filter|_policy\b|policy_violation",  # OpenAI, Azure, Kimi
    r"data_?inspection_?failed",  # DashScope
    r"sensitivecontentdetected|sensitive_words_detected",  # Volcengine, One API
)
REFUSAL = _any_of(
    r"content exists risk",  # DeepSeek
    r"(input|output) new_sensitive",  # MiniMax
    r"unsafe or sensitive content|不安全或敏感内容",  # Z.ai
)
BAD_KEY = _any_of(
    r"api key not valid|pass a valid api key|api key expired",  # Gemini, with a 400
    r"incorrect api key|invalid api.key",  # xAI, with a 400
    r"login fail",  # MiniMax, with a 200
)
BAD_GENERATION_CODE = _any_of("tool_use_failed|json_validate_failed|output_parse_failed")  # Groq
# Local servers answer these with a 500, though the same request can never succeed.
HOPELESS = _any_of(
    r"jinja exception|templateerror|error rendering prompt|roles must alternate",
    r"requires --jinja|(image|audio) input is not supported|prefill is incompatible",  # llama.cpp
    r"does not support (tools|thinking|chat)|requires more system memory",  # Ollama
    r"missing data required for image input|unknown model architecture",  # Ollama
    r"invalid params",  # MiniMax, with a 200
)

# Stop reasons. LangChain repeats one that comes in two chunks, as in "stopstop".
NORMAL_STOP = re.compile(
    r"(stop|end_turn|stop_sequence|tool_calls?|tool_use|function_call"  # the SDKs' types
    r"|eos|eos_token|end|end_of_turn|stop_token"  # Together, TGI, watsonx, other local servers
    r"|completed?|finish(ed)?|stop_criteria_met|normal|(finishreason\.)stop"  # Cohere, Titan, Baidu
    r"|null|none)*"  # no reason, sent as text
)
PAUSED = ("pause_turn", "compaction")
CUT_OFF = _any_of(r"length|max_\w*tokens|token_limit|incomplete")
WINDOW_FULL = _any_of(r"context_\w*exceeded")
SERVER_GAVE_UP = _any_of(r"insufficient_system_resource|timeout|time_limit|network_error")
REFUSED = _any_of(
    r"refusal|content_filter|guardrail",  # the SDKs' types
    r"safety|prohibited|recitation|blocklist|spii|sensitive|toxic",  # Gemini, Z.ai, Cohere
)
ABNORMAL = _any_of(r"error|malformed|failed|abort|cancelled|repetition|unexpected_tool_call")
