"""Agents that do as the user's message says: ">name" transfers, and "!name" calls that tool."""

from enfold import Agent, Run, ToolCall
from enfold.testing import FunctionModel
from enfold_middleware import Handoffs


def obey(request):
    messages = request.state["messages"]  # A specialist's request has no transfers.
    start = max(n for n, one in enumerate(messages) if one.role == "user")
    orders = [word for word in messages[start].text.split() if word[0] in ">!"]
    results = [one for one in messages[start:] if one.role == "tool"]
    if len(results) < len(orders) and not (results and results[-1].is_error):
        name = orders[len(results)].replace(">", "transfer_to_").lstrip("!")
        return ToolCall(str(len(messages)), name)
    has_result = results and not results[-1].text.startswith("Transferred")
    return f"{request.run.agent.name}: {(results[-1] if has_result else messages[start]).text}"


async def pay(run: Run) -> str:
    return f"paid by {run.agent.name}"


def member(name, *middleware, model=obey):
    return Agent(FunctionModel(model), tools=[pay], middleware=middleware, name=name)


def desk(store=None, *of_billing):
    handoffs = Handoffs([member("billing", *of_billing), member("tech")])
    return member("triage", handoffs).replace(store=store)
