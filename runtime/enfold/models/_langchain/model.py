"""A LangChain chat model behind enfold's model contract."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec

from ..._api.model import Model
from ..._support.concurrency import run_to_end
from ..._support.extras import needs_extra
from ..._values.deltas import whole_calls
from ..._values.files import PDF, bare_type
from ...errors import (
    AuthError,
    BadReplyError,
    BadRequestError,
    ContextOverflowError,
    ModelError,
    RateLimitError,
    RefusalError,
    ServerError,
    TransportError,
)
from ...events import Delta, Emit, ReasoningDelta, TextDelta, ToolCallDelta
from ...langchain import needs_asyncio, to_blocks
from ...messages import AssistantMessage, File, Message, ToolMessage, Usage, UserMessage
from .._common.failures import MAX_DETAIL, error_from_body, is_too_large
from .._common.stops import is_cut_off, usual_reason
from .._common.wire import (
    SIGN_OF_LIFE,
    Cutter,
    Deltas,
    Json,
    StreamedCalls,
    build_reply,
    merged_settings,
    private_data,
    tool_call,
    wire_name,
    with_attachments_moved,
    with_unique_ids,
)
from .._openai.chat_request import function_tool
from .._openai.responses_reply import stop_reason
from .._profiles import traits_of

with needs_extra("langchain"):
    from langchain_core import exceptions as lc_errors
    from langchain_core import messages as lc
    from langchain_core.messages.ai import add_ai_message_chunks

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest

_ERRORS: list[tuple[Any, type[ModelError]]] = [
    (lc_errors.ContextOverflowError, ContextOverflowError),
    (lc_errors.ModelRefusalError, RefusalError),
    (lc_errors.ModelRateLimitError, RateLimitError),
    (lc_errors.ModelAuthenticationError | lc_errors.ModelPermissionDeniedError, AuthError),
    (lc_errors.ModelInvalidRequestError | lc_errors.ModelNotFoundError, BadRequestError),
    (lc_errors.ModelConnectionError | lc_errors.ModelTimeoutError, TransportError),
    (lc_errors.IncompleteStreamError | ConnectionError | TimeoutError, TransportError),
    (lc_errors.ModelAPIError, ServerError),
]


class LangChainModel(Model):
    """A LangChain chat model, as it is. It runs on asyncio only."""

    provider = "langchain"

    def __init__(self, chat_model: Any) -> None:
        if not hasattr(chat_model, "bind_tools"):
            raise TypeError(
                f"This {type(chat_model).__name__} is not a LangChain chat model. Pass the model "
                "itself, and not a chain around it."
            )
        self.chat_model = chat_model
        names = (getattr(chat_model, key, None) for key in ("model_name", "model", "model_id"))
        self.name = next((n for n in names if n and isinstance(n, str)), type(chat_model).__name__)
        profile = getattr(chat_model, "profile", None) or {}
        self.context_window = profile.get("max_input_tokens")
        # A profile that lists the model's inputs may leave out those that it lacks.
        self._takes_pdf = bool(profile.get("pdf_inputs", "image_inputs" not in profile))
        self.traits = traits_of(self.provider, self.name, "chat")
        self._issuer = f"langchain:{type(chat_model).__name__}:{self.name}"

    def supports_file(self, file: File) -> bool:
        return self._takes_pdf and bare_type(file) == PDF

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        needs_asyncio(f"The LangChain model {self.name}")
        streamed = _ChunkedCalls()
        try:
            reply = self._reply(await self._call(request, emit, streamed))
        except ModelError as error:
            error.model = error.model or self.id
            raise
        if emit is not None:
            for delta in whole_calls(reply, streamed.with_arguments):
                await emit(delta)
        return reply

    async def _call(
        self, request: ModelRequest, emit: Emit | None, streamed: _ChunkedCalls
    ) -> lc.AIMessage:
        history = with_attachments_moved(
            with_unique_ids(request.messages, self.traits), images=False
        )
        messages = [self._message(message) for message in history]
        if request.system_prompt:
            messages.insert(0, lc.SystemMessage(request.system_prompt))
        model, settings = self._with_tools(request), merged_settings({}, request)
        if emit is None:
            try:
                return cast(lc.AIMessage, await model.ainvoke(messages, **settings))
            except Exception as error:
                raise _translate(error) from error
        chunks = []
        stream = model.astream(messages, **settings)
        try:
            while (chunk := await _next(stream)) is not None:
                chunks.append(chunk)
                for delta in _deltas(chunk, streamed):
                    await emit(delta)
        finally:
            await run_to_end(stream.aclose)  # a cancelled run must not leak its response
        if not chunks:
            raise BadReplyError("The stream has no message in it.")
        # A model that cannot stream yields one whole message.
        return add_ai_message_chunks(*chunks) if len(chunks) > 1 else chunks[0]

    def _with_tools(self, request: ModelRequest) -> Any:
        if not request.tools:
            return self.chat_model
        tools = [function_tool(tool, self.traits.schema_style) for tool in request.tools]
        choice = "any" if request.tool_choice == "required" else request.tool_choice
        try:
            return self.chat_model.bind_tools(tools, **({"tool_choice": choice} if choice else {}))
        except NotImplementedError:
            raise BadRequestError(
                f"{self.name} cannot call tools: it does not implement bind_tools."
            ) from None

    def _message(self, message: Message) -> lc.BaseMessage:
        if isinstance(message, UserMessage):
            return lc.HumanMessage(to_blocks(message.content))
        if isinstance(message, ToolMessage):
            return lc.ToolMessage(
                to_blocks(message.content),
                tool_call_id=message.tool_call_id,
                name=wire_name(message.name) if message.name else None,
                status="error" if message.is_error else "success",
            )
        if not isinstance(message, AssistantMessage):
            return lc.SystemMessage(message.content)
        calls = [
            {"id": c.id, "name": wire_name(c.name), "args": c.args} for c in message.tool_calls
        ]
        data = private_data(message, self._issuer)
        if data is None:
            return lc.AIMessage(message.content, tool_calls=calls)
        return lc.AIMessage(
            _filled(data["blocks"], message, calls),
            tool_calls=calls,
            response_metadata={"output_version": "v1", "model_provider": data["provider"]},
        )

    def _reply(self, reply: lc.AIMessage) -> AssistantMessage:
        if refusal := reply.additional_kwargs.get("refusal"):
            raise RefusalError(f"The model declined to answer: {refusal}")
        # A chunk's `tool_calls` guess the end of arguments that were cut off. Read the raw text.
        raw: Sequence[Any] = getattr(reply, "tool_call_chunks", None) or [
            *reply.tool_calls,
            *reply.invalid_tool_calls,
        ]
        calls = [tool_call(call.get("id"), call.get("name"), call.get("args")) for call in raw]
        blocks = cast(list[Json], reply.content_blocks)
        text, reasoning = _joined(blocks, "text"), _joined(blocks, "reasoning")
        about = reply.response_metadata
        private = None
        if any(map(_must_return, blocks)):
            layout = msgspec.to_builtins([*map(_emptied, blocks)], enc_hook=str)
            private = {"blocks": layout, "provider": about.get("model_provider")}
        return build_reply(
            self.id,
            self._issuer,
            text,
            reasoning,
            calls,
            _usage(reply),
            usual_reason(_stop_reason(about), self.traits),
            private,
        )


def _stop_reason(about: Json) -> str:
    """Each integration has a key of its own for it."""
    keys = "finish_reason", "stop_reason", "stopReason", "done_reason", "normalized_finish_reason"
    reasons = [
        str(reason).lower() for reason in (stop_reason(about), *map(about.get, keys)) if reason
    ]
    if reasons and reasons[0] == "content_filter":
        return reasons[0]
    return next(filter(is_cut_off, reasons), reasons[0] if reasons else "")


async def _next(stream: AsyncGenerator[Any]) -> Any:
    try:
        return await anext(stream, None)
    except Exception as error:
        raise _translate(error) from error


class _ChunkedCalls(StreamedCalls):
    """Groups the chunks of calls as LangChain does when it adds them up."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[object, list[tuple[object, ToolCallDelta]]] = {}

    def take(self, chunk: lc.ToolCallChunk) -> Deltas:
        # A chunk joins the first call with its index, unless the two have different ids.
        index, call_id, name = chunk.get("index"), chunk.get("id") or "", chunk.get("name") or ""
        calls = [] if index is None else self._seen.setdefault(index, [])
        for at, (key, call) in enumerate(calls):
            if not (call_id and call.id) or call_id == call.id:
                calls[at] = key, self.begin(key, call.id or call_id, call.name + name)
                break
        else:
            key = object()
            calls.append((key, self.begin(key, call_id, name)))
        return self.add(key, chunk.get("args") or "")


def _deltas(chunk: lc.AIMessage, streamed: _ChunkedCalls) -> Deltas:
    blocks = cast(list[Json], chunk.content_blocks)
    texts = ReasoningDelta(_joined(blocks, "reasoning")), TextDelta(_joined(blocks, "text"))
    deltas: list[Delta | ToolCallDelta] = [delta for delta in texts if delta.text]
    for piece in getattr(chunk, "tool_call_chunks", ()):
        deltas += streamed.take(piece)
    return deltas or SIGN_OF_LIFE


def _joined(blocks: list[Json], kind: str) -> str:
    return "".join(block.get(kind) or "" for block in blocks if block["type"] == kind)


def _must_return(block: Json) -> bool:
    """Whether a block has something, such as a signature, that text and calls do not carry."""
    return "extras" in block or block["type"] in ("reasoning", "non_standard", "server_tool_call")


def _emptied(block: Json) -> Json:
    """A block without what the message itself holds, so that a guard's edit leaves no copy."""
    kind = block["type"]
    kept: Json = {key: block[key] for key in ("id", "extras") if key in block}
    if kind in ("text", "reasoning"):
        return {"type": kind, **kept, **({kind: len(block[kind])} if kind in block else {})}
    if kind in ("tool_call", "tool_call_chunk", "invalid_tool_call"):
        return {"type": "tool_call", **kept}
    return block


def _filled(blocks: list[Json], message: AssistantMessage, calls: list[Json]) -> list[Any]:
    texts = {"text": Cutter(message.content), "reasoning": Cutter(message.reasoning)}
    remaining = iter(calls)
    filled = []
    for block in blocks:
        kind = block["type"]
        if kind in texts and kind in block:
            block = block | {kind: texts[kind].take(block[kind])}
        elif kind == "tool_call":
            if (call := next(remaining, None)) is None:
                continue
            block = block | call
        filled.append(block)
    return filled


def _usage(reply: lc.AIMessage) -> Usage:
    usage = cast(Json, reply.usage_metadata or {})
    read, written = usage.get("input_token_details") or {}, usage.get("output_token_details") or {}
    # ChatAnthropic moves the cache writes to these keys, if the API tells them apart.
    short, long = (read.get(f"ephemeral_{ttl}_input_tokens") or 0 for ttl in ("5m", "1h"))
    return Usage(
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        read.get("cache_read") or 0,
        read.get("cache_creation") or short + long,
        written.get("reasoning") or 0,
        long,
    )


def _translate(error: Exception) -> ModelError:
    """The same failure in enfold's family, where retry and fallback middleware can see it."""
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and not isinstance(error, lc_errors.ContextOverflowError):
        # The providers' SDKs keep the response, which tells billing from throttling.
        body = getattr(error, "body", None) or str(error)
        headers = getattr(getattr(error, "response", None), "headers", None)
        return error_from_body(body, status if status >= 400 else None, headers)
    kind = next((ours for theirs, ours in _ERRORS if isinstance(error, theirs)), ModelError)
    if kind in (ModelError, BadRequestError) and is_too_large(str(error)):
        kind = ContextOverflowError
    return kind(f"{type(error).__name__}: {error}"[:MAX_DETAIL])
