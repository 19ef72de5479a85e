"""The providers that speak OpenAI's APIs, by the prefix of a model's name."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import urlsplit


class Server(NamedTuple):
    url: str
    key_variables: tuple[str, ...]
    json_schema: bool = False  # whether all of its current models take a response schema
    pdf: bool = False  # whether it takes a PDF in a message


SERVERS = {
    "openai": Server("https://api.openai.com/v1", ("OPENAI_API_KEY",), True, pdf=True),
    # Each Azure resource has its own address.
    "azure": Server("", ("AZURE_OPENAI_API_KEY",), True, pdf=True),
    "cerebras": Server("https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",)),
    "dashscope": Server(
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1", ("DASHSCOPE_API_KEY",)
    ),
    "deepseek": Server("https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",)),
    "fireworks": Server("https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",)),
    "gemini": Server(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        True,
    ),
    "groq": Server("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "huggingface": Server("https://router.huggingface.co/v1", ("HF_TOKEN",)),
    "mistral": Server("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), True, pdf=True),
    "ollama": Server("http://localhost:11434/v1", ("OLLAMA_API_KEY",), True),
    "openrouter": Server("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), pdf=True),
    "together": Server("https://api.together.xyz/v1", ("TOGETHER_API_KEY",)),
    "xai": Server("https://api.x.ai/v1", ("XAI_API_KEY",), True),
}

COMPATIBLE = "openai-compatible"


def gpt_version(name: str) -> tuple[int, int]:
    """As (5, 6) for "gpt-5.6-sol", and (0, 0) for a model of another family."""
    found = re.match(r"gpt-(\d)(?:\.(\d+))?(?!\d)", name.lower())
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def provider_at(url: str) -> str:
    """The provider that an address belongs to, or COMPATIBLE."""
    parts = urlsplit(url)
    if (parts.hostname or "").endswith((".azure.com", ".azure.us", ".azure.cn")):
        return "azure"
    for provider, server in SERVERS.items():
        if server.url and urlsplit(server.url)[:2] == parts[:2]:
            return provider
    return COMPATIBLE
