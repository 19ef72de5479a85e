"""Hiding a catalogue of tools until the model searches it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Annotated, TypedDict

from enfold import ModelFlow, ModelRequest, Run, Tool

from .._calling import maybe_await
from .._options import check_count
from .._tool_names import ForTools, Named, Tools, names_of
from ._common import without
from ._ranking import rank

Retriever = Callable[[str, Sequence[Tool]], Awaitable[Iterable[Named]] | Iterable[Named]]

_DESCRIPTION = """\
Find more tools. Many are hidden until you search for them, so search before you say that you \
cannot do something. The tools found can be called in your next reply."""
_LONGEST_QUERY = 1000


def _union(old: list[str], new: list[str]) -> list[str]:
    return [*dict.fromkeys(old + new)]


def _listing(found: Sequence[Tool]) -> str:
    if not found:
        return "No tool matches. Try other words, or another language."
    return "You can now call:" + "".join(f"\n- {t.name}: {t.description[:200]}" for t in found)


class SearchState(TypedDict):
    found_tools: Annotated[list[str], _union]


class ToolSearch(ForTools):
    """Offer `searchable_tools` only once the model has found them with `tool_search(query)`.

    They are tools, which join the agent's, or names of the agent's; by default, all of its tools.
    A search finds up to `k`, which stay on offer for the thread, in the state key "found_tools".
    `retriever(query, tools)` returns tools or names, best first, and may be async; the default is
    BM25. `format_results(tools)` words the result. A tool not yet found does not run.
    """

    state_schema = SearchState

    def __init__(
        self,
        searchable_tools: Tools | None = None,
        *,
        k: int = 5,
        retriever: Retriever = rank,
        format_results: Callable[[Sequence[Tool]], str] = _listing,
        search_tool_name: str = "tool_search",
        search_tool_description: str = _DESCRIPTION,
        check_names: bool = True,
    ) -> None:
        check_count("k", k, 1)
        given = [searchable_tools] if isinstance(searchable_tools, str | Tool) else searchable_tools
        if given is not None and not isinstance(given, Iterable):
            raise TypeError(
                "searchable_tools is a list of tools or names. To vary it from run to run, hide "
                "tools in a hook that is listed before ToolSearch."
            )
        listed = [*(given or ())]
        super().__init__(None if given is None else listed, check_names)
        self.k = k
        self.retriever = retriever
        self.format_results = format_results
        self._search_name = search_tool_name
        search = Tool(
            self._search,
            name=search_tool_name,
            description=search_tool_description,
            idempotent=True,
        )
        self.tools = [search, *(one for one in listed if not isinstance(one, str))]

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        # What a hook further out has hidden is not to be found either.
        catalogue = request.run.locals[self] = self._catalogue(request.tools)
        found = request.state.get("found_tools", ())
        yield without(request, {tool.name for tool in catalogue}.difference(found))

    def _catalogue(self, tools: Iterable[Tool]) -> list[Tool]:
        return [t for t in tools if self._covers(t.name) and t.name != self._search_name]

    async def _search(self, query: str, run: Run) -> str:
        """Search the catalogue.

        Args:
            query: A few words for what the tool should do.
        """
        catalogue = run.locals[self] if self in run.locals else self._catalogue(run.tools.values())
        ranked = await maybe_await(self.retriever(query[:_LONGEST_QUERY], catalogue))
        tools = {tool.name: tool for tool in catalogue}
        names = [name for name in dict.fromkeys(names_of(ranked)) if name in tools][: self.k]
        if names:
            run.update(found_tools=names)
        return self.format_results([tools[name] for name in names])
