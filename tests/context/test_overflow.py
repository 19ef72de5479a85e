"""Results that fit one by one but overflow together are moved out or cut, and the run goes on."""

import re

import pytest

from enfold import Agent, ContextOverflowError, wrap_model_call
from enfold.testing import FunctionModel
from enfold_middleware import (
    ContextEditing,
    Filesystem,
    Summarization,
    ToolResultLimit,
    TrimMessages,
    estimate_tokens,
)
from support.agents import assert_valid, call, results, texts

pytestmark = pytest.mark.anyio

WINDOW = 8000
PAGES = [call("page", str(n), n=n, words=2500) for n in range(5)] + [
    call("page", "s", n=9, words=9)
]


async def page(n: int, words: int):
    return f"start{n} {'word ' * words}end{n}"


class Narrow:
    """A model that overflows past `WINDOW`, and otherwise follows a script."""

    def __init__(self, *script, window=None):
        self.script, self.accepted, self.refused = [*script], [], 0
        self.model = FunctionModel(self.reply, context_window=window)

    def reply(self, request):
        if estimate_tokens(request.messages) > WINDOW:
            self.refused += 1
            raise ContextOverflowError
        self.accepted.append(request.messages)
        return self.script.pop(0)

    async def run(self, middleware, text="Read them", tools=(page,)):
        agent = Agent(self.model, tools=tools, middleware=middleware)
        return await agent.run(text, thread_id="t")


def summaries():
    return Summarization(summarizer=lambda old: "So far.", trigger=None)


KINDS = [Filesystem, summaries, ToolResultLimit, TrimMessages, ContextEditing]


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("kinds", [[], *([kind] for kind in KINDS), KINDS, KINDS[::-1]])
async def test_the_run_goes_on_with_both_ends_of_each_result(kinds, window):
    narrow = Narrow(PAGES, call("page", "again", n=7, words=1), "Done.", window=window)
    result = await narrow.run([kind() for kind in kinds])
    assert result.output == "Done."
    assert_valid(result.messages)
    *long, short = texts(results(narrow.accepted[1]))
    assert [f"start{n}" in text and text.endswith(f"end{n}") for n, text in enumerate(long)] == [
        1
    ] * 5
    assert short == await page(9, 9)


@pytest.mark.parametrize("kinds", [[], *([kind] for kind in KINDS[1:]), KINDS[1:]])
async def test_a_cut_is_told_and_the_thread_keeps_all(kinds, caplog):
    narrow = Narrow(PAGES, "Done.")
    result = await narrow.run([kind() for kind in kinds])
    [warning] = [one.message for one in caplog.records if "shortened" in one.message]
    assert "results of page" in warning
    assert "characters left out" in results(narrow.accepted[1])[0].text
    assert results(result.messages)[0].text == await page(0, 2500)


@pytest.mark.parametrize(("window", "refused"), [(None, 1), (WINDOW, 0)])
async def test_filesystem_moves_them_once_and_loses_nothing(window, refused):
    narrow = Narrow(PAGES, call("ls"), "Done.", window=window)
    result = await narrow.run([Filesystem()])
    paths = re.findall(r"large_tool_results/\w+\.txt", " ".join(texts(result.messages)))
    assert [result.state["files"][path] for path in paths] == [
        await page(n, 2500) for n in range(5)
    ]
    assert narrow.refused == refused


async def test_pages_of_files_are_cut_and_not_moved(tmp_path):
    (tmp_path / "a").write_text(("x" * 99 + "\n") * 150)
    narrow = Narrow([call("read_file", str(n), file_path="a") for n in range(4)], "Done.")
    await narrow.run([Filesystem(tmp_path)])
    assert all("left out" in text for text in texts(results(narrow.accepted[1])))


async def test_what_a_hook_hid_from_the_request_does_not_come_back():
    @wrap_model_call
    async def hide(request):
        hidden = [m.replace(content=m.text.replace("start", "*")) for m in request.messages]
        yield request.replace(messages=hidden)

    narrow = Narrow(PAGES, "Done.")
    result = await narrow.run([hide, Filesystem()])
    assert "start" not in " ".join(texts(narrow.accepted[1]))
    assert results(result.messages)[0].text == await page(0, 2500)


async def test_a_history_that_has_only_grown_is_left_to_a_summary():
    narrow = Narrow(*[call("page", str(n), n=n, words=500) for n in range(15)], "Done.")
    await narrow.run([summaries(), ToolResultLimit()])
    assert narrow.refused and not any(
        "left out" in m.text for sent in narrow.accepted for m in sent
    )


async def test_tries_do_not_multiply_when_the_results_are_not_to_blame():
    narrow = Narrow(PAGES, "Done.")
    with pytest.raises(ContextOverflowError):
        await narrow.run([kind() for kind in KINDS], text="word " * 6380)
    assert narrow.refused <= 7
