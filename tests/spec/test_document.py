import json

import pytest

import gpuflow
from gpuflow.spec import document
from gpuflow.spec.validation import json_schema
from tests.support import ROOT, write

SMALL = "version: 1\nname: café\noutputs: [x]\nnodes:\n  - {allocate: x, shape: [2], dtype: int32, init: 3}\n"


def parsed(text):
    return document.parse(f"key: {text}", "f.yaml").value["key"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001), ("064", 64), ("0x10", 16), ("0o17", 15), ("-.5", -0.5), ("-.inf", float("-inf")),
        ("on", "on"), ("no", "no"), ("4:8", "4:8"), ("2026-01-01", "2026-01-01"), ("1_000", "1_000"),
        ("true", True), ("~", None), ("'7'", "7"), ("!!str 7", "7"),
        ("[ceil_div(n, 4), min(a, max(b, 2))]", ["ceil_div(n, 4)", "min(a, max(b, 2))"]),
        ("{i: range(0, 8, 2), j: 3}", {"i": "range(0, 8, 2)", "j": 3}),
    ],
)  # fmt: skip
def test_scalars_follow_yaml_1_2(text, value):
    assert parsed(text) == value and type(parsed(text)).__mro__[-2] is type(value).__mro__[-2]


def test_merge_keys_yield_to_own_keys_and_to_earlier_merges():
    found = parsed("[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {<<: [*a, *b], x: 3}]")
    assert found[2] == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_files_open_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "my pipeline é.yaml"
    path.write_bytes(SMALL.replace("\n", newline).encode(encoding))
    assert gpuflow.load(path).name == "café"


def test_quoted_numbers_anchors_and_a_closing_marker_work(tmp_path):
    text = """
        ---
        version: "1"
        x-base: &base {dtype: int32, init: "3"}
        params: {n: "2"}
        outputs: [x]
        nodes:
          - {<<: *base, shape: ["n * 2"],\tallocate: x}
        ---
    """
    with gpuflow.load(write(tmp_path, text)).compile("cpu") as executor:
        assert executor.run()["x"].tolist() == [3] * 4


def laughs(depth=12, width=9):
    levels = (f"x-{level}: &a{level} [{', '.join([f'*a{level - 1}'] * width)}]" for level in range(1, depth))
    return "x-0: &a0 [1]\n" + "\n".join(levels)


def loops(*sizes, body="{allocate: 'x{i0}', shape: [], dtype: bool}"):
    for level, size in enumerate(sizes):
        body = f"{{for: {{i{level}: range({size})}}, nodes: [{body}]}}"
    return f"version: 1\nnodes: [{body}]"


def looped(variables, body="", more=""):
    first = (
        f"version: 1\nparams: {{word: {'w' * 4000}}}\nnodes:\n- {{allocate: x, shape: [4000], dtype: bool}}"
    )
    return f"{first}\n- {{for: {{{variables}}}, {more} nodes: [{body}]}}"


PAIRS = "{from: x, to: x}, " * 2000
NAMED = "{allocate: '{word}{word}{i}', like: x}"


def shaped(expression):
    return f"version: 1\nnodes: [{{allocate: x, dtype: bool, shape: ['{expression}']}}]"


EXCESSES = {
    "size": (lambda: "#" * 9_000_000, "limited to 8.0 MiB"),
    "values": (lambda: "x-data: [" + "1," * 10**6 + "]", "limited to 500,000 lines and commas"),
    "nesting": (lambda: "nodes: " + "[" * 100_000, "nesting is limited"),
    "nesting by alias": (lambda: laughs(99, 1), "nesting is limited"),
    "aliases": (laughs, "aliases are limited"),
    "own alias": (lambda: "nodes: &a [*a]", "needs an anchor"),
    "written out": (lambda: "nodes:\n" + "- {copy: c}\n" * 50_001, "limited to 50,000 nodes"),
    "one loop": (lambda: loops("10**30"), "limited to 50,000 nodes"),
    "nested loops": (lambda: loops(999, 999, 999), "limited to 50,000 nodes"),
    "empty loops": (lambda: loops(999, 999, 999, body=""), "limited to 150,000 loops and passes"),
    "empty variable": (lambda: looped("i: range(40000), j: range(40000), k: range(0)"), "loops and passes"),
    "skipped loops": (lambda: looped("i: range(9999)", "{repeat: 1, when: 0, nodes: []}," * 99), "passes"),
    "variables": (lambda: looped(", ".join(f"i{n}: [0]" for n in range(2000))), "limited to 64 variables"),
    "long head": (lambda: looped(f"i: range(9999), j: 'range(min({'i,' * 900}0))'"), "heads of its loops"),
    "loop over a size": (lambda: looped("i: range(999), j: range(x.size)", "{copy: c}"), "50,000 nodes"),
    "copy items": (lambda: looped("i: range(20000)", f"{{copy: c, items: [{PAIRS}]}}"), "2,000,000 values"),
    "inherited after": (lambda: looped("i: range(40000)", "{copy: c}", f"after: [{'x,' * 99}],"), "values"),
    "long code": (lambda: looped("i: range(40000)", f"{{kernel: k, code: {'a' * 9999}}}"), "characters in"),
    "filled text": (lambda: looped("i: [0]", f"{{copy: '{'{word}' * 10**6}'}}"), "10,000 characters"),
    "filled names": (lambda: looped("i: range(9999)", NAMED), "filled in"),
    "view": (lambda: looped("i: [0]", f"{{allocate: v, view: 'x[{'None,' * 16}]'}}"), "limited to 16 axes"),
    "batch": (lambda: shaped("2**40") + "\nbatch: true\ninputs: [x]", "limited to 1,048,576 samples"),
    "long expression": (lambda: shaped("1+" * 5000 + "1"), "limited to 2,000 characters"),
    "deep expression": (lambda: shaped("-" * 1500 + "1"), "limited to 100 levels|cannot read"),
    "power": (lambda: shaped("9**9**9"), "too large"),
    "digits": (lambda: shaped("9" * 1500), "too large"),
    "buffer": (lambda: shaped("2**60"), "over the limit"),
}  # fmt: skip


@pytest.mark.parametrize("name", EXCESSES)
def test_a_pipeline_past_a_limit_is_refused_before_it_is_built(tmp_path, name):
    make, message = EXCESSES[name]
    with pytest.raises(gpuflow.SpecError, match=message) as caught:
        gpuflow.load(write(tmp_path, make()))
    assert caught.value.location.line


def test_a_loop_that_is_left_out_costs_little_however_long_it_is(tmp_path):
    for variables in ("i: range(10**9)", "i: range(40000), j: range(40000), k: range(0)"):
        text = looped(variables, "{copy: 'c{i}'}", "when: false,")
        assert list(gpuflow.load(write(tmp_path, text)).graph) == ["x"]


def test_tables_of_numbers_do_not_count_as_values(tmp_path):
    table = f"{{allocate: 't{{i}}', shape: [1000], dtype: int32, init: {list(range(1000))}}}"
    assert len(gpuflow.load(write(tmp_path, looped("i: range(2100)", table))).graph) == 2101


def test_after_does_not_multiply_as_it_passes_through_nodes_that_are_left_out(tmp_path):
    skipped = "{copy: 'c{i + 1}', when: false, after: ['c{i}', 'c{i}']}"
    text = looped("i: range(99)", skipped).replace("- {for", "- {copy: c0, fill: 0, to: x}\n- {for")
    text += "\n- {allocate: y, like: x}\n- {copy: last, fill: 0, to: y, after: c99}"
    assert gpuflow.load(write(tmp_path, text)).graph.has_edge("c0", "last")


def test_the_schema_file_matches_the_models():
    stored = json.loads((ROOT / "schemas/pipeline.schema.json").read_text())
    assert stored == json.loads(json_schema()), "run: gpuflow schema > schemas/pipeline.schema.json"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("pipelines/*/pipeline.yaml")), ids=lambda path: path.parent.name
)
def test_editors_accept_the_examples_and_refuse_a_wrong_key(path):
    jsonschema = pytest.importorskip("jsonschema")
    schema, example = json.loads(json_schema()), document.read(path).value
    assert "$schema=../../schemas/pipeline.schema.json" in path.read_text()
    jsonschema.validate(example, schema)
    example["nodes"][0]["colour"] = "red"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example, schema)
