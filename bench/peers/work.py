"""One description of a run for all runtimes, with the counts that show it was done."""

import logging
import re
from itertools import cycle, islice

PROMPT = "What is the weather in Oslo? Write to ada@example.com."
ANSWER = "It is sunny."
WORD = "word "
EMAIL = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
GAP = 0.02  # seconds between two deltas of a paced stream
# Prose, cut as a tokenizer cuts it: with the space before each word.
TOKENS = re.findall(
    r" ?\w+|\W",
    " It is sunny in Oslo today, with a light wind from the west and a high of 18 degrees. Clouds"
    " move in toward the evening, so take a jacket if you plan to stay out late. Tomorrow looks"
    " much the same, though there may be a shower or two.",
)

log = logging.getLogger("enfold")


class Work:
    """By default the reference run: the model, one async tool, and the model again.

    layers: pass-through wrappers around each model call and each tool call
    nodes: pairs of hooks that do nothing, before and after the run
    tools: calls in the first reply; with none, the first reply is the answer
    deltas: stream an answer of this many pieces
    history: earlier messages to send with the prompt
    stack: logging, retries, call limits, and redaction of email addresses in the input
    url: call this OpenAI-compatible server in place of the in-process model
    """

    gate = None  # if set, the in-process model waits for it

    def __init__(self, layers=0, nodes=0, tools=1, deltas=0, history=0, stack=False, url=None):
        self.layers, self.nodes, self.tools, self.deltas = layers, nodes, tools, deltas
        self.history, self.stack, self.url = history, stack, url
        self.model_calls = self.tool_calls = self.passes = self.pieces = self.records = 0
        self.calls = [(f"call_{n}", "weather", {"city": "Oslo"}) for n in range(tools)]
        self.prompt_seen = ""
        if stack:
            self._count_log_records()

        async def weather(city: str) -> str:
            """Today's weather in a city."""
            self.tool_calls += 1
            return "sunny"

        self.weather = weather

    def _count_log_records(self):
        def count(record):
            self.records += 1

        handler = logging.Handler()
        handler.emit = count
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)

    def earlier(self):
        """The history, as roles and texts of 200 characters."""
        roles = ("user", "assistant")
        return [(roles[n % 2], f"{n:04} " + "words " * 32 + "end") for n in range(self.history)]

    async def think(self, prompt, has_results):
        """The in-process model: the tool calls to make, or none when it is time to answer."""
        self.model_calls += 1
        self.prompt_seen = prompt
        if self.gate is not None:
            await self.gate.wait()
        return () if has_results else self.calls

    def check(self, answer):
        """After one run: was all of the work done, and no more?"""
        model_calls = 2 if self.tools else 1
        expected = {
            "answer": WORD * self.deltas or ANSWER,
            "model_calls": 0 if self.url else model_calls,
            "tool_calls": self.tools,
            "passes": self.layers * (model_calls + self.tools) + 2 * self.nodes,
            "pieces": self.deltas,
        }
        for name, value in expected.items():
            found = answer if name == "answer" else getattr(self, name)
            assert found == value, f"{name}: {found!r}, not {value!r}"
        if not self.url:
            assert self.prompt_seen.startswith(PROMPT[:20]), "the model did not get the prompt"
            assert bool(EMAIL.search(self.prompt_seen)) != self.stack, "redaction is wrong"
        assert not self.stack or self.records >= model_calls + self.tools, "calls were not logged"


def paced_prompt(kind, deltas, earlier_turns=0):
    """`kind` is "prose", "tool" for a tool call and then prose, or "stamps" for times."""
    return f"{kind} {deltas} {earlier_turns} What is the weather in Oslo?"


def prose(deltas):
    return "".join(islice(cycle(TOKENS), deltas))


def openai_client(url):
    """The OpenAI SDK as its docs advise for concurrency: on aiohttp, with the pool opened up."""
    import httpx2
    import openai

    limits = httpx2.Limits(max_connections=2000, max_keepalive_connections=2000)
    http = openai.DefaultAioHttpClient(limits=limits)
    patience = {"max_retries": 0, "timeout": 200}  # a saturated loop is slow even to connect
    return openai.AsyncOpenAI(base_url=url, api_key="key", http_client=http, **patience)


def plain_stack():
    """For a runtime with no built-ins for these: the least that logs, retries and limits a call.

    Each is `async def layer(call, counts)`, where `counts` is a dict that belongs to the run.
    """

    async def logged(call, counts):
        result = await call()
        log.info("call done")
        return result

    async def retried(call, counts):
        try:
            return await call()
        except ConnectionError:
            return await call()

    async def limited(call, counts):
        counts["calls"] = counts.get("calls", 0) + 1
        if counts["calls"] > 20:
            raise RuntimeError("too many calls")
        return await call()

    return [logged, retried, limited]
