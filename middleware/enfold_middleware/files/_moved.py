"""Results too large to show. On disk, other threads could read them, so they stay in the state.

Each has its path as its own key, so that storing one does not write the others again.
"""

from __future__ import annotations

from enfold import Run

FOLDER = "large_tool_results"


def moved_under(run: Run, name: str) -> dict[str, str]:
    """The thread's moved results by path: the one of that name, or all if it names their folder."""
    keys = (key for key in run.state if key.startswith(f"{FOLDER}/"))
    moved = {key: run.state[key] for key in keys if name in (FOLDER, key)}
    if run.parent is not None and run.thread_id in (None, run.parent.thread_id):
        return moved_under(run.parent, name) | moved  # a subagent may be asked to read one
    return moved
