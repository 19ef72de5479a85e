"""What the model works with: its instructions, its tools, its plan, and which model it is."""

from ._emulator import ToolEmulator
from ._prompt import SystemPrompt
from ._router import ModelRouter
from ._search import ToolSearch
from ._selector import ToolSelector
from ._todos import TodoList

__all__ = ["ModelRouter", "SystemPrompt", "TodoList", "ToolEmulator", "ToolSearch", "ToolSelector"]
