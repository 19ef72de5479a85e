"""The Messages and Responses APIs, as translations from and to Chat Completions.

A request keeps only what the simulated model reads: its texts, tools and output schema.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ._completions import Json


class Format(NamedTuple):
    to_chat: Callable[[Json], Json]
    from_chat: Callable[[Json], Json]


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(_text(part.get("text") or part.get("content") or "") for part in content)


def _chat(body: Json, messages: list[Json], tools: list[Json], choice: Any, output: Any) -> Json:
    return {
        "model": body["model"],
        "messages": messages,
        "tools": [{"function": tool} for tool in tools],
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "response_format": {"json_schema": output} if "schema" in (output or ()) else None,
    }


def _from_messages(body: Json) -> Json:
    if "max_tokens" not in body:
        raise ValueError("max_tokens is required.")
    messages = [{"role": "system", "content": _text(body["system"])}] if "system" in body else []
    for turn in body["messages"]:
        content = turn["content"]
        is_result = not isinstance(content, str) and content[-1]["type"] == "tool_result"
        messages.append({"role": "tool" if is_result else turn["role"], "content": _text(content)})
    tools = [
        {"name": tool["name"], "parameters": tool["input_schema"]}
        for tool in body.get("tools", ())
        if "input_schema" in tool
    ]
    choice = body.get("tool_choice") or {"type": "auto"}
    output = body.get("output_config", {}).get("format")
    return _chat(body, messages, tools, choice if "name" in choice else choice["type"], output)


def _to_messages(completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion["usage"]
    message = choice["message"]
    blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in message.get("tool_calls", ()):
        name, args = call["function"]["name"], call["function"]["arguments"]
        blocks.append(
            {"type": "tool_use", "id": call["id"], "name": name, "input": msgspec.json.decode(args)}
        )
    reasons = {"tool_calls": "tool_use", "length": "max_tokens"}
    reason = reasons.get(choice["finish_reason"], "end_turn")
    return {
        "id": completion["id"].replace("chatcmpl-", "msg_"),
        "type": "message",
        "role": "assistant",
        "model": completion["model"],
        "content": blocks,
        "stop_reason": "refusal" if "refusal" in message else reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "service_tier": "batch",
        },
    }


def _from_responses(body: Json) -> Json:
    items = [{"content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    messages = [{"role": "system", "content": body.get("instructions")}]
    for item in items:
        if "output" in item:
            messages.append({"role": "tool", "content": _text(item["output"])})
        elif "content" in item:
            messages.append({"role": item.get("role", "user"), "content": _text(item["content"])})
    tools = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
    output = body.get("text", {}).get("format")
    return _chat(body, messages, tools, body.get("tool_choice"), output)


def _to_responses(completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion["usage"]
    message, number = choice["message"], completion["id"].removeprefix("chatcmpl-")
    parts: list[Json] = []
    if "refusal" in message:
        parts.append({"type": "refusal", "refusal": message["refusal"]})
    elif message["content"] is not None:
        parts.append({"type": "output_text", "text": message["content"], "annotations": []})
    said = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
    calls = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    is_cut = choice["finish_reason"] == "length"
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [{**said, "content": parts}, *calls] if parts else calls,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


CHAT = Format(dict, dict)
MESSAGES = Format(_from_messages, _to_messages)
RESPONSES = Format(_from_responses, _to_responses)
