"""The table of profiles. It goes from the general to the particular, as later entries win.

A source such as "pydantic/pydantic-ai#1886" is an issue or a pull request on GitHub. "Recorded"
means a reply or a request in pydantic-ai's test cassettes.
"""

from __future__ import annotations

from typing import Any

from ..._values.files import EXTENSIONS, PDF
from ...errors import ContextOverflowError, QuotaError, RateLimitError, RefusalError
from .profile import COMPATIBLE, Profile

# In these two, the groups are the version.
_GPT = r"^gpt-(\d)(?:\.(\d+))?(?!\d)"
_CLAUDE = r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?"

_OPENAI = "openai|azure"
_OPENAI_OR_GATEWAY = f"openai|azure|{COMPATIBLE}"
_OPENAI_MODEL = r"^(gpt-\d|o\d)"
_MISTRAL_MODEL = r"[a-z][sx]tral"
_OPEN_MODEL = rf"{_MISTRAL_MODEL}|gemma|qwen|llama|deepseek"
_OPENAI_APIS = "chat|responses"
_CLAUDE_APIS = "messages|converse"


def _provider(name: str, base_url: str, *key_variables: str) -> Profile:
    variables = key_variables or (f"{name.upper()}_API_KEY",)
    return Profile(provider=name, base_url=base_url, key_variables=variables, source="Its docs")


def _roles(*, strict: bool) -> dict[str, Any]:
    return dict.fromkeys(("alternating_roles", "reply_after_results", "ends_with_user"), strict)


def _as_openai(provider: str, model: str) -> list[Profile]:
    """OpenAI's rules hold for all of its own models, and elsewhere for those with its names."""
    return [
        Profile(
            provider=provider, model=model, source="The openai SDK's request types",
            max_tokens_field="max_completion_tokens", native_output="always", cache_key=True,
        ),
        Profile(
            provider=provider, model=model, api="chat", call_id_pattern=".{1,40}",
            source="agno-agi/agno#5382",
        ),
        Profile(
            provider=provider, model=model, api="responses", file_types=(*EXTENSIONS,),
            source="OpenAI's guide to file inputs",
        ),
    ]  # fmt: skip


# fmt: off
PROFILES: list[Profile] = [
    # Addresses and keys
    _provider("openai", "https://api.openai.com/v1"),
    _provider("azure", "", "AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),  # one URL per resource
    _provider("cerebras", "https://api.cerebras.ai/v1"),
    _provider("dashscope", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
    _provider("deepseek", "https://api.deepseek.com/v1"),
    _provider("fireworks", "https://api.fireworks.ai/inference/v1"),
    _provider(
        "gemini", "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY", "GOOGLE_API_KEY",
    ),
    _provider("groq", "https://api.groq.com/openai/v1"),
    _provider("huggingface", "https://router.huggingface.co/v1", "HF_TOKEN"),
    _provider("mistral", "https://api.mistral.ai/v1"),
    _provider("ollama", "http://localhost:11434/v1"),
    _provider("openrouter", "https://openrouter.ai/api/v1"),
    _provider("together", "https://api.together.xyz/v1"),
    _provider("xai", "https://api.x.ai/v1"),
    Profile(
        provider="openai", source="The openai SDK's client",
        header_variables={
            "openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID",
        },
    ),
    Profile(provider="azure", token_variables=["AZURE_OPENAI_AD_TOKEN"], source="The openai SDK"),
    Profile(
        provider="anthropic", key_variables=["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
        token_variables=["ANTHROPIC_AUTH_TOKEN"], source="The anthropic SDK's client",
    ),
    Profile(provider="bedrock", key_variables=["AWS_BEARER_TOKEN_BEDROCK"], source="botocore"),

    # The APIs, and the servers that copy them
    Profile(api="chat", call_id_pattern="(?s).+", source="Kimi reads a tool's name from the id"),
    Profile(
        api="messages", max_tokens=4096, file_types=[PDF], forced_tool_choice="unless_thinking",
        source="The anthropic SDK's types, and Anthropic's guide to thinking",
    ),
    Profile(
        provider=f"{COMPATIBLE}|gemini|mistral|ollama|xai", api="chat",
        native_output="without_tools",
        source="Their docs. The schema is a grammar for the whole reply, so no tool can be called.",
    ),
    Profile(provider=f"{_OPENAI_OR_GATEWAY}|mistral|openrouter", file_types=[PDF], source="Docs"),
    Profile(provider="local", named_tool_choice=False, source="llama.cpp's server"),

    # OpenAI
    *_as_openai(_OPENAI, ""),
    *_as_openai(COMPATIBLE, _OPENAI_MODEL),
    Profile(host=r"(api\.openai\.com|\.azure\.\w+)$", **_roles(strict=False), source="Its docs"),
    Profile(
        model=r"^(openai[/.])?(gpt-\d|o\d|chatgpt)", think_tags="paired", **_roles(strict=False),
        source="OpenAI's docs",
    ),
    Profile(provider="azure", model=_OPEN_MODEL, **_roles(strict=True), source="Their templates"),
    Profile(model=r"^(gpt-3|gpt-4(-|$))", native_output="never", source="OpenAI's model pages"),
    Profile(model=r"^(gpt-3|gpt-4(-\d|$)|o[13]-mini)", file_types=[], source="The same"),
    Profile(model=r"^gpt-[34]", encrypted_reasoning=False, source="They do not reason"),
    Profile(
        provider=_OPENAI, model=_GPT, since=(5, 4), needs_responses=True,
        source="openai/openai-openapi#541: Chat Completions refuses tools while these reason",
    ),
    Profile(
        provider=_OPENAI, needs_responses=True, source="ResponsesModel in the openai SDK",
        model=r"^(gpt-[\d.]+|o\d)-pro|codex|deep-research|^computer-use|^gpt-(daybreak|rosalind)",
    ),
    Profile(provider=_OPENAI_OR_GATEWAY, model=_GPT, since=(5, 4), tool_search=True, source="Docs"),
    Profile(provider=_OPENAI_OR_GATEWAY, model=_GPT, since=(5, 6), cache_points=True, source="SDK"),

    # Tool schemas. The default is for llama.cpp: containers/kubernetes-mcp-server#758.
    Profile(provider=f"{_OPENAI}|bedrock", schema_style="standard", source="Their docs"),
    Profile(model=r"^(openai[/.])?(gpt-\d|o\d)", schema_style="standard", source="OpenAI's docs"),
    Profile(model="claude", schema_style="claude", source="microsoft/azure-devops-mcp#317"),
    Profile(model="gemini", schema_style="openapi", source="zed-industries/zed#44875"),
    Profile(model="kimi|moonshot", schema_style="openapi", source="MoonshotAI/kimi-cli#1595"),

    # Bedrock's vendors
    Profile(
        api="converse", forced_tool_choice="never", reply_after_results=False,
        file_types=[t for t, end in EXTENSIONS.items() if end.startswith(("pdf", "doc", "xls"))],
        source="botocore's service model",
    ),
    Profile(
        api="converse", model=r"(meta|mistral|writer)\.", text_beside_calls=False,
        reply_after_results=True, source="pydantic-ai's Bedrock profiles",
    ),
    Profile(api="converse", model=r"meta\.", images_in_results=True, source="The same"),
    Profile(
        api="converse", model=r"amazon\.nova", forced_tool_choice="always", result_status=True,
        images_in_results=True, cache_points=True, cache_points_after_results=False,
        source="botocore's service model, and pydantic-ai's Bedrock profiles",
    ),
    Profile(
        api="converse", model=r"nova-micro|titan-text-premier|mistral-small|cohere\.command-light",
        file_types=[], source="Bedrock's table of supported features",
    ),
    Profile(api="converse", cache_reads_are_limited=False, source="Bedrock's guide to quotas"),

    # Claude
    Profile(
        model="claude", forced_tool_choice="unless_thinking", binds_reasoning=True,
        alternating_roles=False, reply_after_results=False, ends_with_user=True,
        think_tags="paired", result_status=True, images_in_results=True, files_in_results=True,
        source="Anthropic's guides to thinking and tools",
    ),
    Profile(model=_CLAUDE, since=(5, 5), forced_tool_choice="never", source="The same"),
    Profile(
        model=r"claude-(?:fable|mythos)-(\d+)(?:[-.](\d)(?!\d))?", since=(5, 1),
        forced_tool_choice="never", source="The same",
    ),
    Profile(
        api=_CLAUDE_APIS, model=_CLAUDE, since=(3, 7), max_tokens=16384, most_max_tokens=64000,
        source="BerriAI/litellm#41529: Converse stops at 4,096 unless it is given a limit",
    ),
    Profile(
        api=_CLAUDE_APIS, model=_CLAUDE, since=(3, 7), cache_points=True,
        cache_reads_are_limited=False, source="Anthropic's guides to caching and rate limits",
    ),
    Profile(
        api=_CLAUDE_APIS, model=r"claude-opus-4(-[01]\b|-20|@|$)", most_max_tokens=32000,
        source="BerriAI/litellm#14785",
    ),
    Profile(
        api=_CLAUDE_APIS, model=_CLAUDE, since=(4, 5), native_output="always", tool_search=True,
        long_cache=True, source="Anthropic's and Bedrock's docs",
    ),
    Profile(
        api=_CLAUDE_APIS, model=_CLAUDE, since=(4, 6), most_max_tokens=128000,
        source="Effect-TS/effect#7129",
    ),
    Profile(
        api="converse", model=_CLAUDE, since=(4, 7), native_output="never",
        source="pydantic-ai's Bedrock profiles",
    ),

    # Gemini and Grok
    Profile(
        model="gemini|grok", reasoning_only_in_total=True, reply_after_results=False,
        think_tags="paired", source="Recorded",
    ),
    Profile(provider="gemini|xai", reasoning_only_in_total=True, source="Recorded"),
    *(
        Profile(
            provider=provider, model=model, stand_in_signature="skip_thought_signature_validator",
            source="Google's guide to thought signatures",
        )
        for provider, model in [("gemini", ""), (COMPATIBLE, "gemini")]
    ),

    # Mistral
    Profile(
        provider="mistral", stream_options=False, file_part="document_url",
        call_id_pattern="[A-Za-z0-9]{9}", call_id_length=9, source="Mistral's API reference",
    ),
    Profile(
        api="chat|converse", model=_MISTRAL_MODEL, call_id_pattern="[A-Za-z0-9]{9}",
        call_id_length=9, source="Its chat templates",
    ),

    # DeepSeek, Qwen, Kimi, GLM and other open models
    Profile(
        model=_OPEN_MODEL, null_content=False,
        source="lmstudio-ai/lmstudio-bug-tracker#261, mistralai/mistral-common#324",
    ),
    Profile(
        model=r"gemma-?[12]?[-:]\d+b|^o1-mini", system_role=False,
        source="The templates of Gemma 1 and 2; recorded for o1-mini",
    ),
    *(
        Profile(
            provider=provider, model=model, stand_in_reasoning="", reply_after_results=False,
            source="DeepSeek's guide to thinking mode, and MoonshotAI/kimi-cli#2141",
        )
        for provider, model in [("deepseek", ""), (COMPATIBLE, "^deepseek-")]
    ),
    Profile(
        api=f"{_OPENAI_APIS}|messages", model="deepseek", forced_tool_choice="unless_thinking",
        source="pydantic/pydantic-ai#1886, BerriAI/litellm#37470",
    ),
    Profile(
        model=r"deepseek-(reasoner|flash|r1|v[4-9])|qwen3\.[5-9]|qwq|thinking|kimi-k(2\.|[3-9])",
        thinks_by_default=True, source="The same, cloudwego/eino#994 and pydantic-ai's profiles",
    ),
    Profile(model="deepseek-reasoner", forced_tool_choice="never", source="It always thinks"),
    Profile(
        api=f"{_OPENAI_APIS}|messages", model=r"qwen3(\.\d+)?-(max|plus|flash)|kimi-k(2\.|[3-9])",
        forced_tool_choice="unless_thinking", source="can1357/oh-my-pi#886, for Qwen",
    ),
    *(
        Profile(
            provider=provider, host=host, forced_tool_choice="unless_thinking",
            errors={"free allocated quota": QuotaError, "insufficient_quota": RateLimitError},
            source="cloudwego/eino#994, and DashScope's error codes",
        )
        for provider, host in [("dashscope", ""), ("", r"aliyuncs\.com$")]
    ),
    Profile(
        host=r"(moonshot\.(ai|cn)|kimi\.com)$", forced_tool_choice="never", stand_in_reasoning=" ",
        reply_after_results=False, source="Moonshot's migration guide, and its users' reports",
    ),
    Profile(
        host=r"(^|\.)(z\.ai|bigmodel\.cn)$", forced_tool_choice="never",
        errors={
            r"\((1113|1304|1308|1309|1310)[,)]": QuotaError,
            r"\(1261[,)]": ContextOverflowError,
            r"\(1301[,)]": RefusalError,
        },
        source="vectorize-io/hindsight#4246, Z.ai's error codes; users' reports for 1261 and 1310",
    ),
    Profile(model=r"^z-ai/", forced_tool_choice="never", source="The same, through OpenRouter"),
    Profile(
        host=r"^api\.meta\.ai$", forced_tool_choice="never", source="justrach/codegraff#751",
    ),
    Profile(
        model=r"deepseek-r1|qwq|qwen3.*thinking|minimax-m2", think_tags="opened_in_prompt",
        source="langgenius/dify#17660, Cerebras/cerebras-cloud-sdk-python#10",
    ),

    # Other hosts
    Profile(
        provider="langchain", model=_CLAUDE, since=(3, 7), cache_reads_are_limited=False,
        source="Anthropic's guide to rate limits",
    ),
    Profile(provider="groq", cache_reads_are_limited=False, source="Groq's guide to rate limits"),
    Profile(
        host=r"scaleway\.(ai|com)$", errors={"insufficient.quota": RateLimitError},
        source="Its users' reports",
    ),
]
"""What enfold knows of each provider and family of models."""
# fmt: on
