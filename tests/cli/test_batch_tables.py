"""`enfold batch` with tables and documents: what is asked, and what is written."""

import csv
import gzip
import io
import json
from datetime import date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from enfold import Agent, AssistantMessage, File, Image
from enfold.testing import FunctionModel, SimulatedProvider
from enfold_cli import main
from support.batch_command import PLAIN, Command

TABLES = ["out.csv", "out.csv.gz", "out.parquet", "out.xlsx"]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path, capsys, monkeypatch)


@pytest.fixture
def answering(monkeypatch):
    """Makes `PLAIN` an agent whose model is a function of the last message, and notes requests."""

    def install(answer):
        requests = []

        def reply(request):
            requests.append(request)
            return answer(request.messages[0])

        monkeypatch.setattr("support.batch_agents.plain", Agent(FunctionModel(reply)))
        return requests

    return install


def rows_of(path):
    """Read by other libraries than wrote it, where there is one."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).worksheets[0].values
        return [dict(zip(header, row, strict=True)) for row in rows]
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if ".jsonl" in path.name:
        return [json.loads(line) for line in data.splitlines()]
    rows = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
    return [{name: cell or None for name, cell in row.items()} for row in rows]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_has_the_input_in_order_and_then_the_results(batch, tmp_path, name):
    batch.input, batch.output = tmp_path / "in.csv", tmp_path / name
    batch.input.write_text("zip,Text,status\n007,slow é,new\n008,,old\n009,fail,\n010,d,\n011,e,\n")
    batch("--prompt", "{text}", "--limit", 4, code=1)
    rows = [{name: cell or None for name, cell in row.items()} for row in rows_of(batch.output)]
    assert " ".join(rows[0]).startswith("zip Text status output result_status error input_tokens")
    assert [[*row.values()][:5] for row in rows] == [
        ["007", "slow é", "new", "SLOW É", "done"],
        ["008", None, "old", None, "failed"],
        ["009", "fail", None, None, "failed"],
        ["010", "d", None, "D", "done"],
        ["011", "e", None, None, "pending"],
    ]
    assert rows[1]["error"].endswith("in.csv, line 3: text is empty.")
    assert (int(rows[0]["input_tokens"]), rows[0]["cost"]) == (6, None)


@pytest.mark.parametrize("name", ["out.json", "out.txt", "out", "out.xlsx.gz"])
def test_a_name_that_says_no_format_is_refused(batch, tmp_path, name):
    batch.rows("a")
    batch.output = tmp_path / name
    assert ".parquet or .xlsx" in batch(code=2)
    assert not [*tmp_path.glob("out*")]


def test_parquet_keeps_its_types(batch, tmp_path):
    batch.input, batch.output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    given = pa.table(
        {
            "input": pa.array(["a", "b"]).dictionary_encode(),
            "at": pa.array([1, None], pa.timestamp("ns", "UTC")),
            "price": [Decimal("1.50"), None],
            "tags": [[{"n": 1}], []],
            "small": pa.array([1, 2], pa.int8()),
        }
    )
    pq.write_table(given, batch.input)
    batch()
    assert pq.read_table(batch.output, columns=given.column_names) == pq.read_table(batch.input)


def test_a_column_of_several_types_loses_no_value_in_parquet(batch, tmp_path):
    batch.output = tmp_path / "out.parquet"
    first = {"input": "a", "any": 1, "n": 1, "flag": True, "big": 2**60 + 1, "empty": {}}
    last = {"input": "a", "any": "x", "n": 1.5, "flag": 2, "big": 0.5, "late": [1]}
    batch.rows(*[first] * 1024, last)
    batch("--limit", 1)
    rows = [[*row.values()][1:7] for row in rows_of(batch.output)]
    assert rows[0] == ["1", 1.0, "true", str(2**60 + 1), "{}", None]
    assert rows[-1] == ["x", 1.5, "2", "0.5", None, [1]]


def test_files_whose_types_differ_give_readable_text(batch, tmp_path):
    batch.input, batch.output = "*.parquet", tmp_path / "out.parquet"
    pq.write_table(pa.table({"input": ["a"], "took": [timedelta(hours=1)]}), "1.parquet")
    pq.write_table(pa.table({"input": ["b"], "took": ["long"]}), "2.parquet")
    batch()
    assert [row["took"] for row in rows_of(batch.output)] == ["1:00:00", "long"]


def test_a_workbook_keeps_its_numbers_and_dates(batch, tmp_path):
    batch.input, batch.output = tmp_path / "in.xlsx", tmp_path / "out.xlsx"
    with xlsxwriter.Workbook(batch.input) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["input", "day", "n"])
        sheet.write(1, 0, 7, book.add_format({"num_format": "000"}))
        sheet.write(1, 1, date(2024, 2, 1), book.add_format({"num_format": "d mmm yy"}))
        sheet.write(1, 2, 1.25)
    batch()
    cells = openpyxl.load_workbook(batch.output).active[2][:4]
    assert [cell.value for cell in cells] == [7, datetime(2024, 2, 1), 1.25, "007"]
    assert cells[0].number_format == "000"


def test_text_is_no_formula_in_a_spreadsheet(batch, tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(1)", " =1", "{=1}", "<r><t>&</t></r>", "-5", "HTTP://A.B"]
    batch.rows(*({"input": text, "=HEAD()": 1} for text in texts))
    batch.output = tmp_path / "out.xlsx"
    batch()
    sheet = openpyxl.load_workbook(batch.output).active
    assert not [cell for row in sheet for cell in row if cell.data_type == "f" or cell.hyperlink]
    assert [(row["input"], row["output"]) for row in rows_of(batch.output)] == [
        (text, text.upper()) for text in texts
    ]
    batch.output = tmp_path / "out.csv"
    batch()
    rows = rows_of(batch.output)
    assert "'=HEAD()" in rows[0]
    assert [row["input"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert rows[0]["output"] == "'=1+1"


def test_a_value_too_long_for_a_cell_is_whole_on_another_sheet(batch, tmp_path, answering):
    long = "😀" * 17_000 + "end"
    answering(lambda message: long)
    batch.rows("a" * 32_767)
    batch.output = tmp_path / "out.xlsx"
    assert "1 value(s) are too long" in batch()
    [row] = rows_of(batch.output)
    assert len(row["input"]) == 32_767
    assert row["output"].startswith("[Too long for a cell")
    _, *parts = openpyxl.load_workbook(batch.output)["Long values"].values
    assert {part[:2] for part in parts} == {(2, "output")}
    assert "".join(part[3] for part in parts) == long


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_schemas_fields_become_columns_and_a_bad_reply_is_kept(batch, tmp_path, answering, name):
    replies = {
        "Sort a": '{"label": "x", "tags": ["t"]}',
        "Sort b": '{"label": 5}',
        "Sort c": AssistantMessage('{"label": "y', finish_reason="length"),
    }
    answering(lambda message: replies[message.text])
    properties = {"label": {"type": "string"}, "tags": {"type": "array"}}
    (tmp_path / "schema.json").write_text(json.dumps({"type": "object", "properties": properties}))
    (tmp_path / "prompt.txt").write_text("\ufeffSort {text}\r\n")
    batch.rows(*({"text": text, "label": "true"} for text in "abc"))
    batch.output = tmp_path / name
    batch("--schema", "schema.json", "--prompt-file", "prompt.txt", code=1)
    good, invalid, cut = rows_of(batch.output)
    tags = ["t"] if name == "out.parquet" else '["t"]'
    assert [*good.items()][1:4] == [("label", "true"), ("result_label", "x"), ("tags", tags)]
    assert (invalid["result_label"], invalid["output"]) == (None, '{"label": 5}')
    assert (cut["status"], cut["output"]) == ("failed", '{"label": "y')


@pytest.mark.parametrize(
    "name",
    ["out.xlsx", *(pytest.param(n, marks=pytest.mark.slow) for n in [*TABLES[:3], "out.jsonl.gz"])],
)
def test_results_outlive_a_kill(batch, tmp_path, monkeypatch, name):
    batch.rows("a", "hang", "c")
    table = batch.output = tmp_path / name
    with batch.child() as child:
        batch.output = tmp_path / f"{name}.results"
        batch.wait_for(2, child)
    batch.output = table
    monkeypatch.setenv("BATCH_MENDED", "1")
    batch()
    assert [row["output"] for row in rows_of(table)] == ["A", "HANG", "C"]
    assert sorted(batch.calls()) == ["a", "c", "hang", "hang"]


def test_an_edited_table_is_not_replaced_and_a_moved_one_is_free(batch, tmp_path):
    batch.rows("a")
    batch.output = tmp_path / "out.csv"
    batch()
    batch()
    batch.output.write_text("my corrections")
    assert "has been edited" in batch(code=2)
    assert batch.output.rename("mine.csv").read_text() == "my corrections"
    batch()
    assert rows_of(batch.output)[0]["output"] == "A"
    (tmp_path / "out.csv.results").unlink()
    assert "paid for again" in batch(code=2)
    assert batch.calls() == ["a"]


def test_a_folder_of_documents_is_resumed_by_their_content(batch, tmp_path, answering):
    requests = answering(lambda message: message.text)
    batch.input = tmp_path / "docs"
    (batch.input / "more").mkdir(parents=True)
    for name, data in [("a.txt", b"one"), ("more/b.png", PNG), (".DS_Store", b"\0")]:
        (batch.input / name).write_bytes(data)
    batch.output = batch.input / "out.jsonl.gz"
    batch("--prompt", "Describe this.")
    text, image = rows_of(batch.output)
    assert text["id"].endswith("a.txt")
    parts = [request.messages[0].content for request in requests]
    assert ("Describe this.", File(b"one", "text/plain", "a.txt")) in parts
    assert ("Describe this.", Image.from_bytes(PNG, "image/png")) in parts
    (batch.input / "a.txt").write_text("two")
    batch("--prompt", "Describe this.")
    assert len(requests) == 3
    assert rows_of(batch.output)[1] == image


def test_a_column_attaches_its_file_from_the_inputs_folder_only(
    batch, tmp_path, tmp_path_factory, answering
):
    requests = answering(lambda message: "seen")
    outside = tmp_path_factory.mktemp("elsewhere") / "private.txt"
    outside.write_text("private")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.pdf").write_bytes(b"%PDF-1.7")
    (tmp_path / "data/link.txt").symlink_to(outside)
    batch.input = tmp_path / "data/in.csv"
    batch.input.write_text(f"doc\na.pdf\nabsent.pdf\n{outside}\nlink.txt\n.env\n")
    (tmp_path / ".env").write_text("KEY=1")
    batch("--prompt", "Read {doc:file} now.", code=1)
    [request] = requests
    pdf = File(b"%PDF-1.7", "application/pdf", "a.pdf")
    assert request.messages[0].content == ("Read ", pdf, " now.")
    errors = [batch.results()[n]["error"] for n in (1, 2, 3, 4)]
    assert "line 3: there is no file" in errors[0]
    assert all("outside the input's folder" in error for error in errors[1:])
    batch("--prompt", "Read {doc:file} now.", "--file-root", outside.parent, code=1)
    assert batch.outputs()[2] == "seen"


def test_a_dry_run_calls_nothing_and_changes_nothing(batch, tmp_path, capsys):
    def dry_run():
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        words = ["batch", PLAIN, "in.jsonl", "-o", "out.jsonl", "--prompt", "Say {input}"]
        assert main([*words, "--price", "1000,2000", "--dry-run"]) == 0
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return capsys.readouterr().out

    batch.rows("a", "", *"cdef")
    shown = dry_run()
    assert "--- row 0\nSay a\n\n--- row 2\nSay c" in shown
    assert "6 rows: 5 to run, 1 that cannot run." in shown
    assert "$2.03" in shown  # 5 rows, of 6 tokens in and an assumed 200 out
    batch("--prompt", "Say {input}", "--limit", 1)
    shown = dry_run()
    assert "4 to run, 1 with a result" in shown
    assert "$0.0560" in shown  # 4 rows, of 6 tokens in and a measured 4 out


def test_settings_reach_the_model(batch, answering):
    requests = answering(lambda message: "ok")
    batch.rows("a")
    batch("--temperature", 0, "--max-tokens", 9, "--setting", "effort=low", "--setting", "n=[1]")
    assert requests[0].settings == {"temperature": 0, "max_tokens": 9, "effort": "low", "n": [1]}


def test_each_row_names_its_model_its_settings_and_its_file(batch, tmp_path, monkeypatch):
    batch.rows("a")
    (tmp_path / "more.csv").write_text("input\nb\n")
    with SimulatedProvider() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "simulated")
        words = ["--model", "openai:gpt-4o-mini", "in.jsonl", "more.csv", "-o", "out.csv"]
        assert main(["batch", *words, "--max-tokens", "2"]) == 0
    first, second = rows_of(tmp_path / "out.csv")
    assert (first["model"], first["settings"]) == ("openai:gpt-4o-mini", '{"max_tokens":2}')
    assert (first["source"], second["source"]) == ("in.jsonl", "more.csv")
