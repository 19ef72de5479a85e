"""Caps on what a run or a thread may use: requests, tool calls, tokens and money."""

from enfold.tokens import cost_of

from ._budget import Budget
from ._ledger import LimitError
from ._model_calls import ModelCallLimit
from ._tool_calls import ToolCallLimit

__all__ = ["Budget", "LimitError", "ModelCallLimit", "ToolCallLimit", "cost_of"]
