"""CSV, TSV, JSON lines and plain text as sources, as people save them."""

import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuflow import InputError, UsageError
from gpuflow.data.tables import lines as line_tables
from tests.support import buffer, command, write
from tests.tables.support import passing, reading, results
from tests.text.support import lines, process

ROWS = [
    ["007", "good, good; dog", "5"],
    ["008", 'the "cat"\nsat', "1"],
    ["009", "", "3"],
    ["#1", "привет", "2"],
]
HEADER = ["id", "body", "stars"]


def saved(rows=(HEADER, *ROWS), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def kept(source):
    return [[it[name] for name in list(it)[1:-1]] for it in results(reading(), source, keep="*")]


FORMS = {
    "clean": saved(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "mark": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "crlf": saved(lineterminator="\r\n"),
    "cr": saved(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "no last end": saved().rstrip(),
    "empty rows": "\n" + saved([HEADER, [], *ROWS[:2], ["", "", ""], [" "], *ROWS[2:], [], []]),
    "title": "Reviews of 2026\n" + saved(),
    "title and gap": "Reviews, all of them\n\n" + saved(),
    "padded title": "Reviews;;\n;;\n" + saved(delimiter=";"),
    "title of its name": "Body\nMade today\n" + saved(),
    "hint": "sep=;\n" + saved(delimiter=";"),
    "case": saved([["ID", " Body ", "Stars"], *ROWS]),
    "spaces": "".join(
        ", ".join('"' + it.replace('"', '""') + '"' for it in row) + "\n" for row in (HEADER, *ROWS)
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_a_table_as_people_save_it_is_the_clean_one(form, piece, monkeypatch):
    monkeypatch.setattr(line_tables, "_READ_BYTES", piece)
    Path("in.csv").write_bytes(FORMS[form].encode())
    assert kept("in.csv:body") == ROWS
    assert [it["tokens"] for it in lines()] == [5, 5, 0, 1]


def test_packed_files_and_folders_of_tables(caplog):
    Path("all").mkdir()
    Path("all/1.csv.gz").write_bytes(gzip.compress(saved().encode()))
    Path("all/2.csv").write_text("")
    Path("all/10.tsv").write_text(saved([row[::-1] for row in (HEADER, *ROWS)], delimiter="\t"))
    Path("all/README.txt").write_text("These are reviews.")
    found = results(reading(), "all/:body", keep="id")
    assert [(it["item"], it["id"]) for it in found] == list(enumerate([row[0] for row in ROWS] * 2))
    assert (found[5]["source"], found[5]["row"]) == ("all/10.tsv", 1) and "README.txt" in caplog.text
    assert len(results(reading(), "all/*.gz:body")) == 4


def test_empty_rows_are_counted_but_in_one_column_they_are_items():
    Path("in.csv").write_text(FORMS["empty rows"])
    assert process(reading(), "in.csv:body", "out.jsonl")["empty_rows"] == 5
    for name, head in (("one.csv", "review\n"), ("one.txt", "")):
        Path(name).write_text(f"{head}good, bad\n\n# cat\ntext\n\n")
        assert kept(name) == [["good, bad"], [""], ["# cat"], ["text"], [""]]
    Path("one.csv").write_text("x\n1\n\n3\n")
    summary = process(passing(), "one.csv", "out.jsonl", on_error="skip")
    assert [it["x"] for it in lines()] == [1, 3] and "line 3: 'x' is empty" in summary["skipped"][0]["error"]


def test_a_bad_row_fails_alone_and_is_named():
    rows = [
        b"id,body",
        b"1,cat",
        b"2,cat,dog",
        b"3",
        b'4,"cat',
        b"5,dog",
        b'6,"a" b',
        b"7,caf\xe9",
        b"8,on",
        b'9,"x',
    ]
    Path("in.csv").write_bytes(b"\n".join(rows))
    with pytest.raises(
        InputError, match=r"in.csv: line 3: it has 3 cells, and the header has 2 \(in item 1\)"
    ):
        process(reading(), "in.csv:body", "out.jsonl")
    skipped = process(reading(), "in.csv:body", "out.jsonl", keep="id", on_error="skip")["skipped"]
    assert [(it["item"], it["id"]) for it in lines()] == [(0, "1"), (4, "5"), (7, "8")]
    causes = {3: "3 cells", 4: "1 cell", 5: "a quote", 7: "a quote", 8: "not UTF-8", 10: "a quote"}
    for failure, (line, cause) in zip(skipped, causes.items(), strict=True):
        assert (
            failure["item"] == line - 2 and f"line {line}: " in failure["error"] and cause in failure["error"]
        )


def test_a_tsv_need_not_quote_anything():
    Path("in.tsv").write_text('id\tbody\n1\t"good" dog\n2\t"the cat\n3\ton\n')
    assert kept("in.tsv:body") == [["1", '"good" dog'], ["2", '"the cat'], ["3", "on"]]


def test_a_quotation_over_several_rows_of_a_tsv_swallows_none():
    rows = [["1", '"the cat'], ["2", "sat"], ["3", 'on"'], ["4", "dog"]]
    Path("in.tsv").write_text(text := "".join("\t".join(it) + "\n" for it in (["id", "body"], *rows)))
    with pytest.raises(InputError, match="line 2: a quote opens a cell that runs over 3 lines"):
        kept("in.tsv:body")
    Path("in.csv").write_text(text)
    assert kept("in.csv:body") == [["1", "the cat\n2\tsat\n3\ton"], ["4", "dog"]]
    Path("in.tsv").write_text(text + '5\ta "good" dog\n6\t"cat"\n')
    assert kept("in.tsv:body") == [*rows, ["5", 'a "good" dog'], ["6", '"cat"']]
    Path("in.tsv").write_text(FORMS["tabs"])
    assert kept("in.tsv:body") == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [("in.txt", "a\rb\nc\n"), ("in.csv", "text,n\r\na\rb,1\r\nc,2"), ("in.tsv", "n\ttext\n1\ta\rb\n2\tc\n")],
)
def test_a_return_within_a_line_is_text(name, text):
    Path(name).write_bytes(text.encode())
    assert [it["text"] for it in results(reading(), name, keep="text")] == ["a\rb", "c"]


def test_a_header_may_name_only_its_first_column():
    Path("in.csv").write_text("body,\ngood,pos\nbad,neg\n")
    assert kept("in.csv:body") == [["good", "pos"], ["bad", "neg"]]


def test_a_number_is_not_taken_from_the_ids_because_others_are_missing():
    Path("in.csv").write_text("id,v\n1,N/A\n2,5\n")
    with pytest.raises(InputError, match="id, v could each be"):
        results(passing(), "in.csv")


def test_decimal_points_stay_so_beside_a_column_with_commas():
    Path("in.csv").write_text("x;v\n1.5;1,2\n2.125;3,4\n")
    assert [it["x"] for it in results(passing(), "in.csv")] == [1.5, 2.125]


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        ("in.csv", "title,body\ncat,dog\n", "title, body could each be the text for 'text'"),
        ("in.csv:bdoy", saved(), "no column 'bdoy', only 'id', 'body', 'stars'; did you mean 'body'"),
        ("in.csv:body", "body,body\ncat,dog\n", "several columns that are called 'body'"),
        ("in.csv:id,body,stars", saved(), "a text or a pair"),
        ("in.csv", "Reviews\nid,body\n1,cat\n2,dog\n", "line 1 may be a title"),
        ("in.csv", "1,2\n3,4\n", "expected a header"),
        ("in.tsv", "1\tcat\n2\tdog\n", "expected a header"),
        ("in.csv", "review,\ngood,5\nbad,1\ncat,3\n", "expected a header"),
        ("in.csv", "id,body\n" + "a1,\n" * 150 + "a2,cat\n", "id, body could each be"),
        ("in.csv:body", saved().encode("utf-16"), "not UTF-8"),
        ("in.txt", "cat\n".encode("utf-16-le"), "not UTF-8"),
        ("in.txt.gz", gzip.compress(b"cat\n" * 99, mtime=0)[:-12], "damaged or truncated"),
        ("in.jsonl", '[\n{"text": "cat"}', None),
        ("in.jsonl", '[{"text": "cat"}]', "line 1: it is no object"),
        ("in.jsonl", '{"text": 5}', "'text' is 5; expected text"),
        ("in.jsonl", '{"text": null}', "'text' is null"),
    ],
)
def test_what_is_ambiguous_or_unreadable_names_its_cause(source, content, message):
    Path(source.partition(":")[0]).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message or "line 1: it is not JSON"):
        process(reading(), source, "out.jsonl")
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "start"), [("in.txt", b""), ("in.jsonl", b'{"text": "'), ("in.csv", b'text\n"')]
)
@pytest.mark.parametrize("filling", [b"x", b"x" * 1023 + b"\n"])
def test_an_endless_cell_is_refused_without_reading_it(name, start, filling):
    if b"\n" in filling and name != "in.csv":
        pytest.skip("only a quoted cell has several lines")
    # Behind the first 20 MiB it is damaged, which a reader that went on would report.
    Path(f"{name}.gz").write_bytes(
        gzip.compress(start + filling * ((20 << 20) // len(filling)), 1) + b"damage"
    )
    with pytest.raises(InputError, match="over the limit of 16 MiB"):
        process(reading(), f"{name}.gz", "out.jsonl")


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        (["1", " 2.5 ", "-1e3", "TRUE"], "float32", [1, 2.5, -1000, 1]),
        (["9007199254740993", "+7", "3.0", "007"], "int64", [9007199254740993, 7, 3, 7]),
        (["1,5", "2,125", "3"], "float32", [1.5, 2.125, 3]),
        (["1", "2.5", "300", "", "1_0", "n/a", "1,234", "2"], "uint8", [1, *[None] * 6, 2]),
        (["1,5", "1.234", "1e999"], "float32", [1.5, None, None]),
    ],
)
def test_a_cell_is_converted_by_its_buffers_dtype(cells, dtype, expected, caplog):
    Path("in.csv").write_text("id;x\n" + "".join(f"a;{it}\n" for it in cells))
    found = {it["item"]: it["x"] for it in results(passing(dtype=dtype), "in.csv", on_error="skip")}
    assert [found.get(at) for at in range(len(cells))] == expected and "rounded" not in caplog.text


def test_lists_and_several_columns_make_a_vector():
    Path("in.csv").write_text('a,b,list\n1,2,"[1, 2]"\n3,4,"[3, 4]"\n')
    for source in ("in.csv", "in.csv:a,b"):
        assert [it["x"] for it in results(passing([2]), source)] == [[1, 2], [3, 4]]
    rows = [[[1, 2]], [], [[1, 2], [3, 4]], [[1]], [[1, 2]] * 4, [["1", "2"]], [[1, None]], 5, [[5, 6]]]
    Path("in.jsonl").write_text("".join(json.dumps({"x": it}) + "\n\n" for it in rows))
    found = results(passing([3, 2], count="n"), "in.jsonl", on_error="skip")
    assert [(it["item"], it["x"]) for it in found] == [(at, rows[at]) for at in (0, 1, 2, 8)]


def two_inputs():
    nodes = [buffer("a", [3], "int32"), buffer("b", [3], "int32"), {"compute": "add", "do": "y = a + 10 * b"}]
    return {"version": 1, "batch": True, "inputs": ["a", "b"], "outputs": ["y"], "nodes": nodes}


def test_inputs_take_their_columns_by_name_or_from_other_files():
    Path("in.csv").write_text("B,id,A\n" + "".join(f"{n},r{n},1\n" for n in range(8)))
    np.save("a.npy", np.ones(8, np.int32))
    for sources in ("in.csv", ["a=in.csv:a", "b=in.csv"], ["a=a.npy", "b=in.csv"]):
        found = results(two_inputs(), sources, keep="id")
        assert [(it["id"], it["y"]) for it in found] == [(f"r{n}", 1 + 10 * n) for n in range(8)]
    assert len(results(two_inputs(), "in.csv", items=5)) == 5
    np.save("a.npy", np.ones(9, np.int32))
    with pytest.raises(InputError, match="'a' has 9 items, and 'b' from a table has 8"):
        process(two_inputs(), ["a=a.npy", "b=in.csv"], "out.jsonl")


def test_two_tables_do_not_shift_against_each_other_at_empty_rows():
    Path("a.csv").write_text("id,a\n1,1\n,\n3,3\n4,4\n")
    for text in ('{"b": 1}\n\n{"b": 3}\n{"b": 4}\n', '{"b": 1}\n{"b": 3}\n{"b": 4}\n\n'):
        Path("b.jsonl").write_text(text)
        assert [it["y"] for it in results(two_inputs(), ["a=a.csv", "b=b.jsonl"])] == [11, 33, 44]
    Path("b.csv").write_text("id,b\n1,1\n2,2\n,\n4,4\n")
    with pytest.raises(InputError, match="'a' and 'b' have empty rows at different places"):
        results(two_inputs(), ["a=a.csv", "b=b.csv"])


def test_an_empty_table_has_no_rows_for_any_input():
    Path("in.csv").write_text("")
    assert results(two_inputs(), "in.csv") == []


def test_stdin_gives_each_result_as_its_line_comes():
    path = write(Path.cwd(), two_inputs())
    line = [sys.executable, "-m", "gpuflow", "run", path, "--backend=cpu", "-i", "-.jsonl", "-o", "-.jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*line, "--keep", "id", "--max-wait", "0"], **pipes) as running:
        for number in range(3):
            print(json.dumps({"a": number, "b": 1, "id": [number]}), file=running.stdin, flush=True)
            assert json.loads(running.stdout.readline()) == {"item": number, "id": [number], "y": number + 10}
    assert running.returncode == 0
    done = command("run", write(Path.cwd(), reading()), "-i", "-.txt", "-o", "-.csv", input="the cat\n\ndog")
    assert done.stdout.split() == ["item,tokens", "0,2", "1,0", "2,1"]


@pytest.mark.parametrize(
    ("source", "place", "flags", "message"),
    [
        ("in.csv", "out.npy", {"keep": "x"}, "needs a table to copy"),
        ("in.npy", "out.jsonl", {"keep": "x"}, "no input is one"),
        ("in.csv", "out.jsonl", {"every": 2}, "--every keeps"),
        ("in.csv", "in.csv", {}, "would overwrite the input"),
        ("-.csv", "out.jsonl", {}, "stdin cannot be"),
    ],
)
def test_flags_that_cannot_apply_are_refused(source, place, flags, message):
    Path("in.csv").write_text("x\n1\n")
    np.save("in.npy", np.ones(3))
    with pytest.raises(UsageError, match=message):
        process(passing(), source, place, **flags)
