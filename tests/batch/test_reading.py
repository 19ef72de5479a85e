"""Input files as people save them give the clean rows, or a message with the cause and line."""

import gzip
import json
import zipfile
from contextlib import closing
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from enfold.batch.jobs import Rows, Template
from enfold.batch.tables import Files, TableError

CSV = 'id,input\na,"Grüße, Köln"\nb,"two\n  ""lines"""\n'
ROWS = [("a", "Grüße, Köln"), ("b", 'two\n  "lines"')]
JSONL = '{"id":"a","input":"Grüße, Köln"}\n{"id":"b","input":"two\\n  \\"lines\\""}\n'


ARRAY = json.dumps([{"id": id, "input": text} for id, text in ROWS], indent=1)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives each row's id, with its input or else its problem."""
    monkeypatch.chdir(tmp_path)

    def rows(name, content=None, *, prompt=None, id_column=None, limit=200, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with closing(Rows(prompt and Template(prompt), id_column)) as found:
            found.read(Files(name.split(), max_row_size=limit, **options), keep_columns=False)
            return [
                (page.id_of(n), page.problems.get(n, given))
                for page in found.pages
                for n, given in enumerate(page.inputs)
            ]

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
        ("in.csv", "\n\n" + CSV.replace("\nb", "\n\n \nb") + ",\n \n"),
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
        ("in.json", JSONL),
        ("in.json", "\ufeff" + ARRAY),
        ("in.json", f'{{"count": 2, "data": {ARRAY}}}'),
        ("in.jsonl", JSONL.replace('"a",', '"a","unused":NaN,"cut":"\\ud83d",')),
        ("in.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("in.json.gz", gzip.compress(ARRAY.encode(), mtime=0)),
        ("in", JSONL.replace('"input"', '" Input"')),
    ],
)
def test_the_clean_rows(read, name, content):
    assert read(name, content) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named(read, encoding):
    assert read("in.csv", CSV.encode(encoding), encoding=encoding) == ROWS
    with pytest.raises(TableError, match=r"line [12]: .*--encoding"):
        read("in.csv", CSV.encode(encoding))


def test_a_row_without_an_id_has_its_position(read):
    assert read("in.txt", "a, b\r\n\r\n c\u2028d \n") == [(0, "a, b"), (1, "c\u2028d")]
    assert read("in.csv", "input\na\ninput\n\n") == [(0, "a"), (1, "input")]
    assert read("in.jsonl", '{"id":7.0,"input":"a"}\n"b"') == [(7, "a"), (1, "b")]


def test_a_template_fills_in_fields_once_and_as_they_are(read):
    prompt = "{First Name} of {city}"
    table = "Title\nfirst_name;CITY;input\n{city};;\n"
    assert read("in.csv", table, prompt=prompt) == [(0, "{city} of ")]
    assert read("in.jsonl", '{"first name": NaN, "city": Infinity}', prompt=prompt) == [
        (0, " of inf")
    ]
    line = '{"first name": ["A", 1], "city": null}'
    assert read("in.jsonl", line, prompt=prompt) == [(0, '["A", 1] of ')]


def test_a_template_reaches_nested_fields(read):
    line = '{"user": {"First Name": "A", "tags": ["x", "y"]}, "a.b": 1, "a": {"b": 2}}\n'
    rows = read("in.jsonl", line + '{"user": {}}', prompt="{user.first_name} {user.tags[1]} {a.b}")
    assert rows == [(0, "A y 1"), (1, "in.jsonl, line 2: there is no field 'user.first_name'.")]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("in.csv", 'input\na\n""\nc\n', "line 3: input is empty"),
        ("in.csv", "input\na\n\nc\n", "line 3: input is empty"),
        ("in.csv", "input,n\na,1\n,\nc,3\n,\n", "line 3: input is empty"),
        ("in.csv", "n,input\n1,a\n2\n3,c\n", "line 3: there is no field 'input'"),
        ("in.csv", "n,input\n1,a\n2,b, too\n3,c\n", "line 3: the row has 3 cells"),
        ("in.jsonl", '"a"\n{"input": NaN}\n"c"', "line 2: input is empty"),
        ("in.jsonl", '"a"\n\nnull\n"c"', "line 3: there is no field"),
        ("in.jsonl", '"a"\n{"input": "b\n"c"', "line 2: this is not JSON"),
        ("in.json", '["a",\n 7,\n "c"]', "line 2: a row is an object"),
    ],
)
def test_a_row_that_cannot_run_keeps_its_place(read, name, content, problem):
    first, bad, last = read(name, content)
    assert (first, bad[0], last) == ((0, "a"), 1, (2, "c"))
    assert bad[1].startswith(f"{name}, {problem}")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Best ever', "Broke", 'It is 27"', "Fine"],
        ['"Great" is too strong', "ok"],
        ['"Quoted"', "ok"],
        ['"Yes, no"', 'a 5" nail'],
    ],
)
def test_quotes_in_a_tsv_are_ordinary(read, texts):
    content = "n\tinput\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read("in.tsv", content) == [*enumerate(texts)]


def test_a_tsv_that_reads_in_two_ways_needs_the_format(read):
    assert read("in.tsv", 'n\tinput\n1\t"say ""hi"""\n') == [(0, 'say "hi"')]
    content = 'n\tinput\n1\t"Yes, please"\n'
    with pytest.raises(TableError, match=r"line 2: .*--format csv.*--format tsv"):
        read("in.tsv", content)
    assert read("in.tsv", format="csv") == [(0, "Yes, please")]
    assert read("in.tsv", format="tsv") == [(0, '"Yes, please"')]


def test_only_a_named_id_column_must_be_unique(read):
    content = "id,sku,input\n1,007,a\n1,7,b\n1,,c\n"
    assert read("in.csv", content) == [("1", "a"), ("1", "b"), ("1", "c")]
    assert read("in.csv", id_column="SKU")[:2] == [("007", "a"), ("7", "b")]
    assert "line 4: sku is empty" in read("in.csv", id_column="SKU")[2][1]
    with pytest.raises(TableError, match=r"line 3: duplicate id '1', which in.csv, line 2"):
        read("in.csv", id_column="id")


def test_several_files_are_one_table(read, tmp_path):
    (tmp_path / "parts").mkdir()
    for name, content in [("1.csv", "input\na"), ("2.jsonl", '"b"'), ("_SUCCESS", "")]:
        (tmp_path / "parts" / name).write_text(content)
    for paths in ("parts", "parts/*", "parts/1.csv parts/2.jsonl"):
        assert read(paths) == [(0, "a"), (1, "b")]


def test_a_long_array_is_read_across_its_chunks(read):
    texts = [f"é {n} " + "x" * (n % 97) for n in range(5000)]
    content = json.dumps([{"input": text} for text in texts] + [12345], indent=0)
    *rows, last = read("in.json", content)
    assert rows == [*enumerate(texts)]
    assert last[1].startswith("in.json, line 15002:")


def test_parquet_values_are_as_a_person_sees_them(read, tmp_path):
    columns = {
        "code": ["007", None],
        "n": [2**60 + 1, None],
        "share": pa.array([0.1, float("nan")], pa.float32()),
        "price": [Decimal("1.50"), None],
        "day": [date(2024, 2, 1), None],
        "user": [{"name": "A"}, None],
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    first, second = read("in.parquet", prompt="{code} {n} {share} {price} {day} {user.name}")
    assert first == (0, f"007 {2**60 + 1} 0.1 1.50 2024-02-01 A")
    assert second[1].startswith("in.parquet, row 2: code and n")


def test_workbook_values_are_as_a_person_sees_them(read, tmp_path):
    cells = [
        ("007", "@", "007"),
        (7, "000", "007"),
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (0.155, "0.0%", "15.5%"),
        (21345678, "00000\\-0000", "02134-5678"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234567, "#,##0_);[Red](#,##0)", "(1,234,567)"),
        (2.5, "#,##0.00\\ [$€-407]", "2.50 €"),
        (1500, "0.0E+00", "1500"),
        (date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
    ]
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = book.add_worksheet("Data")
        sheet.write(1, 1, "Input")
        sheet.write_row(3, 1, ["Group", "Input"])
        sheet.merge_range(4, 1, 3 + len(cells), 1, "g")
        for row, (value, code, _) in enumerate(cells, 4):
            sheet.write(row, 2, value, book.add_format({"num_format": code}))
    rows = read("in.xlsx", prompt="{group} {input}")
    assert rows == [(n, f"g {text}") for n, (_, _, text) in enumerate(cells)]


def save_as_ods(path, **sheets):
    """Each sheet is a list of rows in OpenDocument's XML."""
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "manifest")
    )
    tables = "".join(
        f'<table:table table:name="{name}">{"".join(rows)}</table:table>'
        for name, rows in sheets.items()
    )
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", f"<manifest:manifest {spaces}/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>{tables}"
            "</office:spreadsheet></office:body></office:document-content>",
        )


def test_a_merged_cell_of_an_ods_file_counts_for_each_of_its_rows(read, tmp_path):
    def cell(text, height=1):
        marks = f'office:value-type="string" table:number-rows-spanned="{height}"'
        return f"<table:table-cell {marks}><text:p>{text}</text:p></table:table-cell>"

    def row(*cells, times=1):
        start = f'<table:table-row table:number-rows-repeated="{times}">'
        margin = '<table:table-cell table:number-columns-repeated="2"/>'
        return f"{start}{margin}{''.join(cells)}</table:table-row>"

    covered = "<table:covered-table-cell/>"
    save_as_ods(
        tmp_path / "in.ods",
        Notes=[row(cell("Read me", height=9))],
        Data=[
            row(times=3),
            row(cell("group"), cell("input")),
            row(cell("g", height=2), cell("a")),
            row(covered, cell("b")),
            row(cell("h"), cell("c", height=2)),
            row(cell("i"), covered),
            row("<table:table-cell/>", cell("d")),
        ],
    )
    rows = read("in.ods", prompt="{group}:{input}")
    assert rows == list(enumerate(["g:a", "g:b", "h:c", "i:c", ":d"]))
    save_as_ods(tmp_path / "bad.ods", Data=[row(cell("input")), row(cell("a", height="x"))])
    with pytest.raises(TableError, match=r"rows-spanned is 'x'.*Save it again, without a password"):
        read("bad.ods")


def test_two_sheets_that_fit_need_a_choice(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        for name in ("May", "June"):
            book.add_worksheet(name).write_column(0, 0, ["input", name, "", "last"])
    with pytest.raises(TableError, match=r"'May', 'June'.*--sheet"):
        read("in.xlsx")
    rows = read("in.xlsx", sheet="June")
    assert rows == [(0, "June"), (1, "in.xlsx, row 3: input is empty."), (2, "last")]
    with pytest.raises(TableError, match="--format xlsx"):
        read("in.csv", (tmp_path / "in.xlsx").read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "Title\nid;prompt\n1;a\n", "line 2: there is no field 'input'.*'id', 'prompt'"),
        ("in.jsonl", '{"text": "a"}', "there is no field 'input'.*'text'"),
        ("in.jsonl", '{"input": ""}', "No row can run.*line 1: input is empty"),
        ("in.csv", "input,Input\na,b\n", "line 1: two fields"),
        ("in.csv", CSV + 'c,"open\nd,e\n', "line 5: a quote is not closed"),
        ("in.csv", CSV + 'c,"open\n' + "d,e\n" * 99, "line 5: the row has over 200"),
        ("in.txt", "a\n" + "b" * 201, "line 2: the row has over 200"),
        ("in.json", f'[\n"{"b" * 201}"]', "line 2: the row has over 200"),
        ("in.json", ARRAY[:-9], "line 8: this is not JSON"),
        ("in.json", '{"input": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("in.jsonl", "plain words\n", "line 1: .*--format"),
        ("in.jsonl", ARRAY, "line 1: .*--format json"),
        ("in.csv", JSONL, "--format jsonl"),
        ("in.txt", JSONL, "--format jsonl"),
        ("in.txt", "id\tinput\n1\ta\n", "--format tsv"),
        ("in.xlsx", CSV, "no workbook.*--format"),
        ("in.parquet", CSV, "no Parquet file.*--format"),
        ("in.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "Cannot read in.csv.gz"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(TableError, match=message):
        read(name, content)


def test_a_row_at_the_limit_is_read(read):
    assert read("in.txt", "\ufeff" + "b" * 200 + "\r\nc") == [(0, "b" * 200), (1, "c")]
