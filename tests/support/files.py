"""Making files, and calling the file tools through an agent."""

from support.agents import results, scripted


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


async def use(middleware, *calls):
    """The result of each call, each made in a round of its own."""
    agent = scripted(*calls, "done", middleware=[middleware], max_steps=len(calls) + 1)
    return results((await agent.run("go")).messages)
