"""Markdown as a tree of elements, which the playground builds without reading any HTML."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Struct

_SAFE_LINKS = ("http://", "https://", "mailto:")
_MAX_DEPTH = 20

# Without `reference`, no line of a reply is hidden as a link's definition.
_PARSER = MarkdownIt("js-default", {"html": False}).disable("reference")


class Element(Struct):
    tag: str
    properties: dict[str, Any]
    children: list[Element | str]


def parse(text: str) -> list[Element | str] | None:
    """The elements of `text`, or None if it is better shown as it is."""
    lines = text.splitlines() or [""]
    # Short rows are filled up to the table's width, so a little text could make a great many cells.
    if max(line.count("|") for line in lines) * len(lines) > 2 * len(text):
        return None
    path = [Element("div", {}, [])]
    for token in _flat(_PARSER.parse(text)):
        if token.nesting < 0:
            path.pop()
            continue
        node = _node(token)
        path[-1].children.append(node)
        if token.nesting > 0 and isinstance(node, Element):
            path.append(node)
        if len(path) > _MAX_DEPTH:
            return None
    return path[0].children


def _flat(tokens: Iterable[Token]) -> Iterable[Token]:
    for token in tokens:
        if token.type == "inline":
            yield from token.children or ()
        elif not token.hidden:
            yield token


def _node(token: Token) -> Element | str:
    match token.type:
        case "link_open":
            return _link(str(token.attrs["href"]), [])
        case "image":  # Loading one would tell its server whatever the model put into the address.
            return _link(str(token.attrs["src"]), [f"[image: {token.content}]"])
        case "softbreak" | "hardbreak":
            return Element("br", {}, [])
        case "code_inline":
            return Element("code", {}, [token.content])
        case "fence" | "code_block":
            return Element("pre", {}, [token.content])
        case "ordered_list_open":
            return Element("ol", {"start": token.attrs.get("start", 1)}, [])
        case "th_open" | "td_open":
            align = str(token.attrs.get("style", "left")).removeprefix("text-align:")
            return Element(token.tag, {"align": align}, [])
    return Element(token.tag, {}, []) if token.tag else token.content


def _link(address: str, children: list[Element | str]) -> Element:
    if not address.lower().startswith(_SAFE_LINKS):
        return Element("span", {}, children)
    properties = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
    return Element("a", properties, children)
