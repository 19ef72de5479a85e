"""Keeping a conversation within the model's window."""

from enfold.tokens import estimate_tokens

from ._editing import ContextEditing
from ._result_limit import ToolResultLimit
from ._summarization import Summarization
from ._trim import TrimMessages

__all__ = ["ContextEditing", "Summarization", "ToolResultLimit", "TrimMessages", "estimate_tokens"]
