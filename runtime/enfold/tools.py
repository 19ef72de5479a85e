"""Tools: functions that a model may call."""

from ._api.tool import Tool, Toolset, tool

__all__ = ["Tool", "Toolset", "tool"]
