"""A plan's hooks in words, for `agent.explain()`."""

from __future__ import annotations

from .._run.plan import Plan
from .._support.introspection import locate


def explain(plan: Plan) -> str:
    order = [
        ("lifespan", "entered in this order"),
        ("transform_input", "once, before anything else"),
        ("wrap_agent", "outermost first"),
        ("before_agent", "once"),
        ("before_model", "each round"),
        ("wrap_model_call", "outermost first"),
        ("wrap_model_attempt", "inside those, and around side calls"),
        ("transform_stream", "when streamed"),
        ("after_model", "each round"),
        ("wrap_tool_call", "each call, outermost first"),
        ("wrap_tool_attempt", "inside those"),
        ("after_agent", "once"),
    ]
    lines = []
    for name, when in order:
        if plan.hooks[name]:
            lines.append(f"{name} ({when})")
        for n, hook in enumerate(plan.hooks[name], 1):
            guard = " [guard]" if hook.owner.guard else ""
            lines.append(f"  {n}. {hook.owner.name}{guard}  {locate(hook.function)}")
    if plan.holds_stream:
        lines.append("A guard has no transform_stream, so a reply streams only once it passed.")
    return "\n".join(lines)
