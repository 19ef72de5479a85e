"""Having a classifier judge what enters and leaves a run."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Literal, cast

import anyio
import msgspec
from anyio import to_thread

from enfold import AssistantMessage, File, Message, MiddlewareError, Run, State, ToolMessage, Update

from .._calling import maybe_await
from .._options import check_numbers, one_of
from ._guard import BlockedError, Guard, M, Source
from ._json_text import unescaped
from ._openai import Endpoint
from ._pii import without_pii

logger = logging.getLogger("enfold.guards")

Verdict = bool | str | Iterable[str] | Mapping[str, bool] | None
Classifier = Callable[[str], Awaitable[Verdict] | Verdict]


class Moderation(Guard):
    """Screens text with `classifier(text)`, by default OpenAI's moderation endpoint.

    A classifier is async, or else runs in a thread. It returns the categories that it flags, or
    True; for clean text, none or False.
    It gets no value that a `PII` guard removes, wherever that is listed.
    Flagged content is never stored or streamed. `exit_behavior` says what follows: "replace" puts
    `violation_message` in its place, "end" also ends the run with that as the answer, and
    "error" raises `BlockedError`. So does a classifier that fails or takes more than `timeout`
    seconds, unless `fail_open`.
    """

    def __init__(
        self,
        classifier: Classifier | None = None,
        *,
        check_input: bool = True,
        check_output: bool = True,
        check_tool_results: bool = False,
        exit_behavior: Literal["end", "error", "replace"] = "end",
        violation_message: str = "This content was withheld by moderation ({categories}).",
        fail_open: bool = False,
        timeout: float | None = 30,
        model: str = "omni-moderation-latest",
        base_url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        one_of("exit_behavior", exit_behavior, "end", "error", "replace")
        check_numbers(timeout=timeout)
        if classifier is not None and not callable(classifier):
            raise TypeError("classifier is a function of the text. Name a model with model=.")
        if "{original_content}" in violation_message or "{category_scores}" in violation_message:
            raise ValueError("violation_message has one field, {categories}. Leave the others out.")
        super().__init__(check_input, check_output, check_tool_results)
        self.classifier = classifier
        self.exit_behavior = exit_behavior
        self.violation_message = violation_message
        self.fail_open = fail_open
        self.timeout = timeout
        self._endpoint = None if classifier else Endpoint(model, base_url, api_key)

    def uses(self, hook: str) -> bool:
        if hook == "before_model":
            return self.exit_behavior == "end"
        return super().uses(hook)

    async def transform_input(self, messages: list[Message], run: Run) -> list[Message]:
        """A client may send the whole conversation each time. Only its new turn ends the run."""
        new = max((n + 1 for n, one in enumerate(messages) if one.role == "assistant"), default=0)
        screened = await super().transform_input(messages, run)
        notices = [one.text for one in screened[new:] if self._is_notice(one)]
        if notices and self.exit_behavior == "end":
            run.locals[self] = notices[-1]
        return screened

    def _is_notice(self, message: Message) -> bool:
        """It may have been put in just now, or earlier, as the message was sent to an actor."""
        pattern = re.escape(self.violation_message).replace(re.escape("{categories}"), ".+")
        is_marked = bool(message.metadata and message.metadata.get("moderated"))
        return is_marked and re.fullmatch(pattern, message.text, re.DOTALL) is not None

    def before_model(self, state: State, run: Run) -> Update:
        if (notice := run.locals.pop(self, None)) is None:
            return None
        return {"append": [_as_answer(notice)], "jump_to": "end"}

    async def _screen(self, message: M, source: Source, run: Run) -> M:
        text = await _text_of(await without_pii(message, source, run))
        if not text or not (categories := _categories(await self._verdict(text, source, run))):
            return message
        is_typed = run.agent is not None and run.agent.output_type is not None
        tool = run.tools.get(run.tool_call.name) if run.tool_call else None
        is_answer = source == "output" or (tool is not None and tool.return_direct)
        ends = self.exit_behavior == "end" or is_answer
        # A notice cannot stand in for a structured answer, so such a run raises instead.
        if self.exit_behavior == "error" or (ends and is_typed):
            raise self._blocked(source, *categories)
        notice = self.violation_message.replace("{categories}", ", ".join(categories))
        old: Message = message
        if source == "output" and isinstance(old, AssistantMessage):
            return cast(
                M, _as_answer(notice).replace(usage=old.usage, model=old.model, cached=old.cached)
            )
        if ends and isinstance(old, ToolMessage) and run.agent and run.tool_call:
            # This is stored with the result, so it holds even if another call pauses the run.
            if run.locals.setdefault((self, run.step), run.idempotency_key) == run.idempotency_key:
                run.update(append=[_as_answer(notice)], jump_to="end")
        elif ends and source != "input":
            run.locals[self] = notice
        if isinstance(old, AssistantMessage):
            return cast(M, AssistantMessage(notice, usage=old.usage, model=old.model))
        if source == "input":
            old = old.replace(metadata={**(old.metadata or {}), "moderated": True})
        return cast(M, old.replace(content=notice))

    async def _verdict(self, text: str, source: Source, run: Run) -> Verdict:
        try:
            with anyio.fail_after(self.timeout):
                if self._endpoint is not None:
                    return await self._endpoint.classify(text, run)
                assert self.classifier is not None
                return await _classify(self.classifier, text)
        except Exception as error:
            problem = type(error).__name__  # its text may quote the content
            if status := getattr(error, "status", None):
                problem += f" {status}"
        if self.fail_open:
            logger.warning("%s let the %s pass unchecked: %s", self.name, source, problem)
            return None
        raise BlockedError(
            f"{self.name} could not check the {source} ({problem}), so it was not let through. "
            "Fix the classifier, or pass fail_open=True.",
            guard=self.name,
            source=source,
            reason=f"The {source} could not be checked. Try again later.",
            status=503,
        )


def _as_answer(notice: str) -> AssistantMessage:
    return AssistantMessage(notice, finish_reason="moderation")


async def _classify(classifier: Classifier, text: str) -> Verdict:
    if any(map(inspect.iscoroutinefunction, (classifier, type(classifier).__call__))):
        return await maybe_await(classifier(text))
    return await maybe_await(await to_thread.run_sync(classifier, text, abandon_on_cancel=True))


async def _text_of(message: Message) -> str:
    parts = [message.text]
    for file in () if isinstance(message.content, str) else message.content:
        if isinstance(file, File):
            parts += file.name, file.text or ""
    if isinstance(message, AssistantMessage):
        parts.append(message.reasoning)
        for call in message.tool_calls:
            if call.args or call.broken_args:
                parts.append(call.broken_args or msgspec.json.encode(call.args).decode())
    return "\n".join([await unescaped(part) for part in parts if part])


def _categories(verdict: Verdict) -> list[str]:
    """A verdict that cannot be read is a bug and not an outage, so `fail_open` does not hide it."""
    if verdict is None or isinstance(verdict, bool):
        return ["flagged"] if verdict else []
    if isinstance(verdict, str):
        return [verdict] if verdict else []
    if isinstance(verdict, Mapping):
        if all(flagged in (True, False, None) for flagged in verdict.values()):
            return [name for name, flagged in verdict.items() if flagged]
    elif isinstance(verdict, Iterable):
        names = [*verdict]
        if all(isinstance(name, str) for name in names):
            return names
    raise MiddlewareError(
        f"The classifier of Moderation returned a {type(verdict).__name__} that is no verdict. "
        "Return a boolean, the flagged categories, or a dict of booleans; compare scores with a "
        "threshold first."
    )
