"""Input files as people save them give the clean rows, or a message with the cause and line."""

import pytest

from enfold_cli._errors import UsageError
from enfold_cli.batch._pending import PendingRows
from enfold_cli.batch._rows import Source
from enfold_cli.batch._template import Template

CSV = 'id,input\na,"Grüße, Köln"\nb,"two\n  ""lines"""\n'
ROWS = [("a", "Grüße, Köln"), ("b", 'two\n  "lines"')]
JSONL = '{"id":"a","input":"Grüße, Köln"}\n{"id":"b","input":"two\\n  \\"lines\\""}\n'


@pytest.fixture
def read(tmp_path):
    def rows(name, content, *, encoding="utf-8", prompt=None, limit=200):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        pending = PendingRows()
        try:
            pending.fill(
                Source(str(path), None, encoding, prompt and Template(prompt), limit), None
            )
            return [(row.id, row.input) for row in pending.next_page()]
        finally:
            pending.close()

    return rows


def delimited(mark):
    return CSV.replace("id,", f"id{mark}").replace(',"', f'{mark}"')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV),
        ("IN.CSV", "\ufeff" + CSV),
        ("in.csv", CSV.replace("\n", "\r\n")),
        ("in.csv", CSV.replace("\n", "\r")),
        ("in.csv", "\n\n" + CSV.replace("\nb", "\n\n,\nb") + ",\n \n"),
        ("in.csv", delimited(";")),
        ("in.csv", delimited(";").replace('"Grüße, Köln"', "Grüße, Köln")),
        ("in.csv", "sep=;\n" + delimited(";")),
        ("in.csv", delimited(", ")),
        ("in.tsv", delimited("\t")),
        ("in.csv", CSV.replace("id,input", ' ID ,"Input "')),
        ("in.csv", 'Prompts, "final", May\n\n' + CSV),
        ("in.csv", "Input\n" + delimited(";")),
        ("in.csv", "Input,\n" + CSV),
        ("in.csv", CSV.replace("\nb", "\n\ufeffid,input\nb")),
        ("in.csv", CSV.replace("input\n", "input,,\n").replace('"\nb', '",,\nb')),
        ("in.jsonl", JSONL),
        ("in.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("in", JSONL.replace('"input"', '" Input"')),
    ],
)
def test_the_clean_rows(read, name, content):
    assert read(name, content) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named(read, encoding):
    assert read("in.csv", CSV.encode(encoding), encoding=encoding) == ROWS
    with pytest.raises(UsageError, match=r"line [12]: .*--encoding"):
        read("in.csv", CSV.encode(encoding))


def test_a_row_without_an_id_has_its_position(read):
    assert read("in.txt", "a, b\r\n\r\n c\u2028d \n") == [(0, "a, b"), (1, "c\u2028d")]
    assert read("in.csv", "input\na\n\ninput\n") == [(0, "a"), (1, "input")]
    assert read("in.jsonl", '{"id":7.0,"input":"a"}\n"b"') == [(7, "a"), (1, "b")]


def test_a_template_fills_in_fields_once_and_as_they_are(read):
    prompt = "{First Name} of {city}"
    table = "Title\nfirst_name;CITY;input\n{city};;\n"
    assert read("in.csv", table, prompt=prompt) == [(0, "{city} of ")]
    line = '{"first name": ["A", 1], "city": null}'
    assert read("in.jsonl", line, prompt=prompt) == [(0, '["A", 1] of ')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "", "has no rows"),
        ("in.csv", "id,input\n", "has no rows"),
        ("in.csv", "Title\nid;prompt\n1;a\n", "line 2: there is no field 'input'.*'id', 'prompt'"),
        ("in.csv", "input,Input\na,b\n", "line 1: two fields"),
        ("in.csv", CSV + "c,one, two\n", "line 5: the row has 3 cell"),
        ("in.csv", CSV + "Exported today\n", "line 5: the row has 1 cell"),
        ("in.csv", CSV + "c,\n", "line 5: input is empty"),
        ("in.csv", CSV + 'c,"open\nd,e\n', "line 5: a quote is not closed"),
        ("in.csv", CSV + 'c,"open\n' + "d,e\n" * 99, "line 5: the row has over 200"),
        ("in.csv", CSV + "a,again\n", "line 5: duplicate id 'a', which line 2"),
        ("in.jsonl", '{"id":1,"input":"a"}\n{"id":"1","input":"b"}', "line 2: duplicate id"),
        ("in.jsonl", JSONL + "plain words\n", "line 3: .*--format text"),
        ("in.jsonl", '[{"input":"a"}]', "line 1: .*jq"),
        ("in.json", '[\n  {"input":"a"}\n]', "line 1: this is a JSON array"),
        ("in.jsonl", '{"input":5}', "line 1: input is text"),
        ("in.jsonl", '{"input":"a","id":[1]}', "line 1: id is text or a whole number"),
        ("in.jsonl", '{"input":"\\ud800"}', "line 1: "),
        ("in.txt", "a\n" + "b" * 201, "line 2: the row has over 200"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_a_row_at_the_limit_is_read(read):
    assert read("in.txt", "\ufeff" + "b" * 200 + "\r\nc") == [(0, "b" * 200), (1, "c")]
