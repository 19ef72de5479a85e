"""Pausing a tool call until a person has decided on it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from hashlib import sha256
from typing import Annotated, Any, TypedDict

import msgspec

from enfold import (
    AssistantMessage,
    Hook,
    Middleware,
    MiddlewareError,
    Redactor,
    Run,
    State,
    Tool,
    ToolCall,
    ToolFlow,
    ToolHandler,
    ToolMessage,
    ToolRequest,
    Update,
)

from .._calling import maybe_await
from .._changed_calls import on_change, tool_of
from .._options import check_count, check_numbers
from .._privacy import output_is_guarded
from .._tool_names import refuse_unknown
from ._decisions import Approve, Decision, Edit, Reject, Respond
from ._hidden import concealed, hidden_values
from ._rules import InterruptOn, Rule, read_rules

_Declined = list[list[Any]]  # the run's id, the round, and the call's fingerprint
_EXPIRED = Reject()  # known by its identity, so that no reviewer can give it


def _of_newest_run(old: _Declined, new: _Declined) -> _Declined:
    return old + new if old and old[0][0] == new[0][0] else new


class _Remembered(TypedDict, total=False):
    declined_calls: Annotated[_Declined, _of_newest_run]


class HumanInTheLoop(Middleware):
    """Pause before the tools in `interrupt_on`, for `Approve`, `Edit`, `Reject` or `Respond`.

    Each name maps to True, False, a condition on the request, or a dict with any of
    `allowed_decisions`, `description` and `when`. "*" stands for every tool not named.
    A run ends once calls have been declined in `max_rejections` of its rounds. A call that
    nobody has decided on after `expires_in` seconds is declined.
    """

    state_schema = _Remembered
    approves = True

    def __init__(
        self,
        interrupt_on: InterruptOn,
        *,
        description_prefix: str = "Approval needed",
        max_rejections: int = 5,
        check_names: bool = True,
        expires_in: float | timedelta | None = None,
    ) -> None:
        check_count("max_rejections", max_rejections, 1)
        if isinstance(expires_in, timedelta):
            expires_in = expires_in.total_seconds()
        check_numbers(expires_in=expires_in)
        self.expires_in = expires_in
        self._rules = read_rules(interrupt_on)
        self.description_prefix = description_prefix
        self.max_rejections = max_rejections
        self._check_names = check_names

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names:
            refuse_unknown(self.name, self._rules, tools)

    def reviews(self, tool_name: str) -> bool:
        """Whether some calls to that tool may need a decision."""
        return self._rules.get(tool_name, self._rules.get("*")) is not None

    def instrument(self, hook: Hook) -> Hook:
        """Refuse a call that an inner hook changes after it has been approved."""
        if hook.name != "wrap_tool_attempt" or hook.owner.approves:
            return hook

        def refuse(request: ToolRequest, handler: ToolHandler) -> Awaitable[ToolMessage]:
            name = request.tool_call.name
            owners = [one.owner for one in request.run.hooks[hook.name]]
            if self.reviews(name) and owners.index(self) < owners.index(hook.owner):
                raise MiddlewareError(
                    f"{hook} changed a call to {name} after {self.name} had seen it, so it was "
                    "not run. List it first, or use wrap_tool_call."
                )
            return handler(request)

        return on_change(hook, refuse)

    def before_model(self, state: State, run: Run) -> Update:
        rounds = {step for id, step, _ in state.get("declined_calls", ()) if id == run.id}
        if len(rounds) < self.max_rejections:
            return None
        notice = f"I stopped, because my tool calls were declined {len(rounds)} times."
        return {"append": [AssistantMessage(notice, finish_reason="limit")], "jump_to": "end"}

    # An attempt hook is inside every `wrap_tool_call`, so it sees the call as it will run.
    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        run, call = request.run, request.tool_call
        if (rule := await self._rule_for(request)) is None:
            yield request
            return

        # The fingerprint is stored, so it is made from placeholders and not from hidden values.
        # Threads of enfold 0.1 have fingerprints of the values, so look for both.
        mark = _fingerprint(call.replace(args=concealed(call.args, hidden_values(run))))
        declined, marks = run.state.get("declined_calls", ()), (mark, _fingerprint(call))
        if any(id == run.id and seen in marks for id, _, seen in declined):
            decision: Decision = Reject()
        else:
            decision = await self._decide(request, await self._question(request, rule), rule)

        match decision:
            case Approve():
                yield request
            case Edit(args):
                hidden = hidden_values(run)
                edited = call.replace(args=Redactor.swap(args, hidden), broken_args=None)
                if edited.args == call.args:
                    yield request.replace(tool_call=edited)
                    return
                # If the call raises, a hook further out may make the result, and the note goes
                # with that. No guard would see the note, so under one it has no arguments.
                shown = concealed(args, hidden)
                run.result_notes[self] = _edit_notice(None if output_is_guarded(run) else shown)
                result = yield request.replace(tool_call=edited)
                run.result_notes.pop(self, None)
                yield _prefixed(result, _edit_notice(shown))
            case Respond(message):
                yield ToolMessage(message)
            case Reject(message):
                run.update(declined_calls=[[run.id, run.step, mark]])
                expired = decision is _EXPIRED
                why = (
                    "Nobody approved this call in time"
                    if expired
                    else "A person declined this call"
                )
                text = f"{why}, so {call.name} was not run. Do not repeat it."
                yield ToolMessage(
                    f"{text} They said: {message}" if message else text, is_error=True
                )

    async def _rule_for(self, request: ToolRequest) -> Rule | None:
        run = request.run
        rule = self._rules.get(request.tool_call.name, self._rules.get("*"))
        if (rule is None and not run.answered) or _cannot_run(request):
            return None
        asked = [one.payload for one in run.answered if _is_approval(one.payload)]
        if rule is not None and (rule.when is None or await maybe_await(rule.when(request))):
            return rule
        # The call has an answer but no rule, so the rules changed while a person was deciding. The
        # innermost approval middleware applies the decision.
        reviews = [h.owner for h in run.hooks["wrap_tool_attempt"]]
        if asked and [one for one in reviews if isinstance(one, HumanInTheLoop)][-1] is self:
            return Rule(asked[0]["allowed_decisions"])
        return None

    async def _question(self, request: ToolRequest, rule: Rule) -> dict[str, Any]:
        call, tool, text = request.tool_call, tool_of(request), rule.description
        if not isinstance(text, str):
            text = await maybe_await(text(request))
        hidden = hidden_values(request.run)
        return {
            "type": "approval",
            "tool": call.name,
            "args": concealed(call.args, hidden),
            "tool_call_id": call.id,
            "description": concealed(text, hidden) or f"{self.description_prefix}: {call.name}",
            "allowed_decisions": rule.allowed,
            "parameters": tool.parameters if tool else {},
        }

    async def _decide(self, request: ToolRequest, question: dict[str, Any], rule: Rule) -> Decision:
        return ask(request, question, rule, self.expires_in)


def ask(
    request: ToolRequest,
    question: dict[str, Any],
    rule: Rule,
    expires_in: float | None,
    on_answer: Callable[[Decision], object] | None = None,
) -> Decision:
    def validate(decision: Decision) -> None:
        if on_answer is not None:
            on_answer(decision)
        if isinstance(decision, Edit) and (tool := tool_of(request)) is not None:
            tool.validate(Redactor.swap(decision.args, hidden_values(request.run)))

    # The key ties the answer to the arguments: if a hook changes them, that is a new question.
    key = f"{_fingerprint(request.tool_call)}:{','.join(rule.allowed)}"
    decision: Decision = request.run.interrupt(
        question,
        key=key,
        answer_type=rule.answer_type,
        validate=validate,
        expires_in=expires_in,
        default=_EXPIRED,
    )
    return decision


def _edit_notice(args: dict[str, Any] | None) -> str:
    became = "" if args is None else f"Its arguments became {msgspec.json.encode(args).decode()}. "
    return (
        f"A person edited this call. {became}"
        "That replaces your request: do not make the original call. The result:"
    )


def _prefixed(result: ToolMessage, text: str) -> ToolMessage:
    content = result.content
    return result.replace(
        content=f"{text}\n{content}" if isinstance(content, str) else [text, *content]
    )


def _is_approval(payload: Any) -> bool:
    return isinstance(payload, dict) and "allowed_decisions" in payload and "tool" in payload


def _cannot_run(request: ToolRequest) -> bool:
    """Nobody need review a call that the loop is about to send back for correction."""
    call, tool = request.tool_call, request.tool
    if tool is None:  # unless a hook has renamed the call, there is no such tool
        return request.run.tool_call == call
    if tool.name != call.name:
        return False
    try:
        tool.validate(call.args)
    except ValueError:
        return True
    return call.broken_args is not None and not call.args


def _fingerprint(call: ToolCall) -> str:
    return sha256(msgspec.json.encode([call.name, call.args], order="sorted")).hexdigest()[:32]
