"""Handing tasks to other agents."""

from ._task import SubAgent, SubAgents

__all__ = ["SubAgent", "SubAgents"]
