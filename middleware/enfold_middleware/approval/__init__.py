"""Who decides whether a tool call runs: a person, a rule, or a model backed by a person."""

from ._auto import AutoApprove
from ._decisions import Approve, Edit, Reject, Respond
from ._human import HumanInTheLoop
from ._permission import ToolPermission

__all__ = [
    "Approve",
    "AutoApprove",
    "Edit",
    "HumanInTheLoop",
    "Reject",
    "Respond",
    "ToolPermission",
]
