"""The route that parses a reply's Markdown."""

import pytest


@pytest.fixture
def render(serve, agent):
    client = serve(agent)
    return lambda *texts: client.post("/playground/markdown", json={"texts": texts})


def nodes(tree):
    for node in tree:
        yield node
        yield from () if isinstance(node, str) else nodes(node["children"])


def test_only_safe_links_have_an_address_and_html_stays_text(render):
    unsafe = ["javascript:alert(1)", "JaVa&#115;cript:x", "data:image/png;base64,AA", "file:///a"]
    unsafe += ["//example.com", "/threads", "#other", "vscode://x", "blob:x"]
    safe = ["https://example.com/a", "HTTP://example.com", "mailto:a@example.com"]
    text = " ".join(f"[a]({one}) ![b]({one})" for one in unsafe + safe)
    links, html = render(text, "<img src=x>\n\n<b>b</b>\n\n[a]: https://example.com").json()
    elements = [node for node in nodes(links) if isinstance(node, dict)]
    assert {node["tag"] for node in elements} == {"p", "span", "a"}
    addresses = [node["properties"]["href"] for node in elements if node["properties"]]
    assert addresses == [one for one in safe for _ in range(2)]
    assert [node["children"] for node in html] == [
        ["<img src=x>"],
        ["<b>b</b>"],
        ["[a]: https://example.com"],
    ]


def test_text_that_would_make_a_huge_or_deep_tree_is_left_plain(render):
    table = "|a" * 200 + "\n" + "|-" * 200 + "\nx" * 200
    assert render(table, ">" * 500 + " deep", "*" * 999 + "a" + "*" * 999, "").json() == [
        None,
        None,
        None,
        [],
    ]
    assert render("x" * 60_000, "x" * 60_000).status_code == 413
