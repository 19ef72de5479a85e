"""The demo agent's tools."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from datetime import datetime
from typing import Any

from enfold import tool

_MAX_LENGTH = 200
_MAX_DIGITS = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_ALLOWED = "Use only plain numbers, parentheses and + - * / % **."


@tool(idempotent=True)
async def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, parentheses and + - * / % **, such as (2 + 3) * 4.
    """
    if len(expression) > _MAX_LENGTH:
        raise ValueError(f"The expression is over {_MAX_LENGTH} characters long.")
    try:
        tree = ast.parse(expression.strip().translate(_SPELLINGS), mode="eval")
    except SyntaxError:
        raise ValueError(_ALLOWED) from None
    value = _evaluate(tree.body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return value
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow) and a and b * math.log10(abs(a)) > _MAX_DIGITS:
                raise OverflowError(f"The result has over {_MAX_DIGITS} digits.")
            return _OPERATORS[type(op)](a, b)
    raise ValueError(_ALLOWED)


@tool(idempotent=True)
async def current_time() -> str:
    """Get the current local date and time."""
    return f"{datetime.now().astimezone():%A %d %B %Y, %H:%M %Z}"
