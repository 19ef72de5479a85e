"""A coding agent: it plans, searches, edits, runs commands in a sandbox, and asks for a review.

    python examples/coding_agent.py --model openai:gpt-5.5 path/to/project "Fix the failing test"

It changes the files in that folder without asking, so give it a copy or a clean checkout.
The sandbox needs bubblewrap, and sees only the project and the system's programs.
"""

import argparse
import sys
from pathlib import Path

import anyio

from enfold import Agent, Model, Reply, RunResult, TextDelta, ToolStart, Withdrawn
from enfold_middleware import (
    FileSearch,
    Filesystem,
    ModelCallLimit,
    ModelRetry,
    Shell,
    SubAgents,
    Summarization,
    TodoList,
)


def build_agent(model: Model | str, project: Path) -> Agent[str]:
    reviewer = Agent(
        model,
        system_prompt="Review the code that you are pointed to. Report real faults only, briefly.",
        middleware=[
            FileSearch(project),
            Filesystem(project, tools=["ls", "read_file"], tool_token_limit_before_evict=None),
            ModelRetry(),
        ],
    )
    return Agent(
        model,
        name="coder",
        system_prompt=(
            "You work on the project in the current folder. Read before you edit, run the tests "
            "after, and have the reviewer look at a change before you call it done."
        ),
        middleware=[
            TodoList(),
            FileSearch(project),
            Filesystem(project),
            Shell(project, command_timeout=120),
            SubAgents(
                [
                    {
                        "name": "reviewer",
                        "description": "Reads a change and reports its faults. Name the files.",
                        "agent": reviewer,
                    }
                ]
            ),
            Summarization(trigger=("tokens", 60_000)),
            ModelCallLimit(run_limit=80),  # the reviewer's calls count too
            ModelRetry(),
        ],
    )


async def work(agent: Agent[str], task: str) -> RunResult[str]:
    async with agent, agent.stream(task) as events:
        async for event in events:
            match event:
                case TextDelta(text):
                    print(text, end="", flush=True)
                case Withdrawn():
                    print(" [withdrawn]")
                case Reply(message) if message.text:
                    print()
                case ToolStart(call):
                    print(f"* {call.name} {str(call.args)[:100]}")
    for todo in events.result.state["todos"]:
        print(f"[{todo['status']}] {todo['content']}")
    return events.result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Have an agent work on a project.")
    parser.add_argument("--model", required=True, help="such as openai:gpt-5.5")
    parser.add_argument("project", type=Path, help="the folder to work in")
    parser.add_argument("task", help="what to do")
    options = parser.parse_args()
    result = anyio.run(work, build_agent(options.model, options.project), options.task)
    if result.status == "incomplete":
        sys.exit(f"The task was not finished: {result.stop_reason}.")
