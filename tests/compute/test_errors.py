import contextlib
import os
import random

import pytest

import gpuflow
from gpuflow.compute import source
from gpuflow.compute.functions import FUNCTIONS
from gpuflow.errors import GpuflowError, SpecError
from tests.support import buffer, load, write

HEAD = """\
version: 1
params: {n: 1000}
inputs: [x, i, p, c]
outputs: [x]
nodes:
  - {allocate: x, shape: [4, 6], dtype: float32}
  - {allocate: i, shape: [], dtype: int32}
  - {allocate: p, shape: [8, 8, 3], dtype: uint8}
  - {allocate: c, shape: [6], dtype: complex64}
  - {allocate: scratch, like: x}
  - {allocate: paged, like: x, memory: host, init: 0}
"""
#: Each with ¦ where the message must point.
MISTAKES = {
    "y = x + ¦scrach": "unknown name 'scrach'; did you mean 'scratch'",
    "y = 1 + ¦sofmax(x)": "unknown function 'sofmax'; did you mean 'softmax'",
    "y = 2 * (¦x + p)": r"float32\[4, 6\] and uint8\[8, 8, 3\] do not broadcast.*x\[:, None\]",
    "y = ¦x.sum(axis=2)": r"float32\[4, 6\] has no axis 2; choose from -2 to 1",
    "y = ¦x.sum(axes=1)": "has no keyword 'axes'; did you mean 'axis'",
    "y = ¦topk(x)": r"topk\(x, k\): missing a required argument: 'k'",
    "¦y = topk(x, 2)": "this gives 2 arrays; name each",
    "¦a, b = x": "2 values are needed",
    "y = x.astype(¦fp16)": "did you mean 'float16'",
    "y = ¦x.reshape(5, -1)": r"has 24 elements, so it cannot take the shape \[5, -1\]",
    "y = {n} + {n * n} + ¦x[:, 2:7]": r"bound 7 is outside axis 1 of float32\[4, 6\]",
    "größe = x + ¦x[4]": "the index 4 is outside axis 0",
    "y = ¦x[x > 0, 1]": "a mask stands alone",
    "y = ¦x[c.real > 0]": r"the mask bool\[6\] must have the shape of the axes",
    "y = ¦x[:i] + x": "the array beside it has its full size",
    "y = ¦fft(x[x > 0])": "fft needs a length that is known before the run",
    "y = ¦pad(x[x > 0], 1, 'edge')": "pad needs a length that is known before the run",
    "y = ¦x[x[:, 0] > 0].ravel()": "ravel needs a length that is known before the run",
    "y = ¦take(x[x[:, 0] > 0], -1)": "take needs a length that is known before the run",
    "y = ¦argmax(x[x[:, 0] > 0].T)": "depends on the data; name an axis",
    "y = ¦linspace(0, 1, len(x[x > 0]))": "num must be known before the run",
    "¦x[x > 0] = x.ravel()": "the array beside it has its full size",
    "y = ¦histogram(x, sort(x[x > 0]))[0]": "the length of the edges must be known",
    "y = ¦ndimage.convolve(x[x > 0], x[x > 1])": "the length of the weights must be known",
    "y = ¦signal.lfilter(x[x > 1], [1], x[x > 0])": "the length of b must be known",
    "y = ¦where(x > 0)[0]": r"write flatnonzero\(mask\)",
    "¦x.sort()": r"write x = sort\(x\)",
    "¦x[p][0] = 1": "gives a copy, so this would be lost",
    "¦add.at(x[p], 0, 1)": "the work of add.at would be lost",
    "¦add.at(p, i, 0.5)": "cannot take 0.5",
    "¦add.at(x, i)": r"write it as in add.at\(x, indexes, values\)",
    "¦multiply.at(x, i, 2)": "'multiply.at': it is missing",
    "y = ¦add.at(x, i, 2)": "put it on a line of its own",
    "y = ¦bincount(p[0, 0])": "the number of bins",
    "y = ¦histogram(x, 'auto')": "bins='auto' is not built",
    "y = ¦sort(c)": "no order",
    "y = ¦quantile(x, 50)": "q must lie between 0 and 1",
    "y = ¦quantile(x, 0.5, method='hazen')": "unknown method 'hazen'",
    "y = ¦interp(x, x, x, period=1)": "has no keyword 'period'",
    "y = ¦ndimage.median_filter(x, 3, origin=1)": "has no keyword 'origin'",
    "y = ¦ndimage.gaussian_filter(x, 1, mode='grid-wrap')": "unknown mode 'grid-wrap'",
    "y = ¦np.random.randn(3)": "write random.standard_normal",
    "y = ¦random.randint(5, 5)": "needs low < high",
    "y = ¦random.choice(3, 4, replace=False)": "4 cannot be chosen from so few",
    "y = ¦sample(x, -1)": "the temperature cannot be negative",
    "¦y = x[:, :i]": "needs 'batch'",
    "y = ¦zeros(i)": "must be known before the run",
    "y = ¦x @ x": r"as many columns on the left \(6\) as rows on the right \(4\)",
    "y = ¦p + 300": "300 does not fit uint8",
    "y = ¦x & 1": "bitwise_and is not defined for float32",
    "y = ¦c < 1": "no order",
    "y = ¦hypot(2**70, 1)": "hypot is not defined",
    "y = ¦i or x": "one value is needed",
    "y = ¦x > 0 and i": "one value is needed.*use &",
    "y = ¦[[0] * 1000] * 1000": "repeats the list too often",
    "y = ¦np.nonzero(x)": "unknown function 'np.nonzero': it is missing from compute; write flatnonzero",
    "y = ¦norm(x)": "write linalg.norm",
    "y = ¦linalg.inv(x)": "'linalg.inv': it is missing from compute; docs",
    "y = ¦scipy.signal.welch(x)": "'scipy.signal.welch': it is missing",
    "y = ¦multiply.outer(x, x)": "'multiply.outer': it is missing",
    "y = ¦ifftn(x)": "'ifftn': it is missing from compute; docs",
    "y = ¦np.linalg.nrom(x)": "did you mean 'linalg.norm'",
    "y = ¦signal.sum()": "unknown name 'signal'",
    "y = ¦linalg.norm(x, 2)": "of the norms of a matrix there is only 'fro', not 2",
    "y = ¦squeeze(x, 0)": "only an axis of length 1",
    "y = ¦cross(x, x)": "vectors of length 3",
    "y = ¦repeat(x, i)": "the number of repeats must be known before the run",
    "y = ¦take(x, 0, mode='wrap')": "has no keyword 'mode'",
    "y = ¦arcsin(c)": "only for real numbers",
    "y = ¦np.resize(p, (2, 2))": "unknown function 'np.resize': it is missing",
    "y = x > ¦0 & x < 1": "put comparisons in parentheses",
    "y = ¦x[i : 2 * i]": "the length of a slice must be known before the run",
    "y = ¦x.softmax()": r"no method 'softmax'; write softmax\(x\)",
    "y = ¦max(x, 0, axis=1)": "with two arguments it compares",
    "y = ¦resize(x, (2, 2))": r"x\[..., None\]",
    "y = ¦resize(p, (2, 2), 'letterbx')": "did you mean 'letterbox'",
    "y = ¦nms(x, x)": r"boxes are \[..., N, 4\]",
    "y = ¦paged + 1": "pageable host memory",
    "y = ¦__import__('os').system('true')": "unknown function '__import__'",
    "y = ¦x.__class__": "no attribute '__class__'",
    "y = x + ¦{nn}": "unknown name 'nn'",
    "¦p = x[0, 0]": r"'p' is uint8\[8, 8, 3\], so it cannot take float32\[\].*astype\(uint8\)",
    "¦p /= 2": "cannot take float32",
    "¦x[0] = x": r"float32\[4, 6\] does not broadcast to \[6\]",
    "¦arange(300)[p] = 1": "the left side is a name",
    "y = ¦p[..., [2, 1, 3]]": "the index 3 is outside axis 2",
    "¦n = 3": "'n' is a param",
    "¦y += 1": "unknown name 'y'",
    "¦scratch += x": "'work' reads 'scratch', but nothing has written it",
    "¦x + 1": "a statement is an assignment",
    "for ¦k in range(3): x += 1": "Loops are 'for' and 'repeat' nodes",
    "y = ¦(x + 1": "was never closed",
    "y = ¦zeros((n, n, n, n))": "limited to 68,719,476,736 elements",
    "y = " + "-" * 100 + "¦x": "limited to 100 levels",
    "¦y = stack([" + "x, " * 700 + "])": "limited to 2,000 characters",
}


@pytest.mark.parametrize(("marked", "message"), MISTAKES.items(), ids=[text[:40] for text in MISTAKES])
def test_a_mistake_is_reported_at_its_line_and_column(tmp_path, marked, message):
    path = write(
        tmp_path,
        f"{HEAD}  - compute: work\n    do: |\n      table = zeros(256)\n      {marked.replace('¦', '')}\n",
    )
    with pytest.raises(SpecError, match=message) as caught:
        gpuflow.load(path)
    assert (caught.value.location.line, caught.value.location.column) == (15, 7 + marked.index("¦"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("{compute: w, do: a, b = topk(x, 2)}", "12:25: YAML has cut the statement here; write 'do: |'"),
        ("{compute: w, do: y = x[1:]}", "YAML has cut the statement here"),
        ("compute: w\n    do: y = x[1: 3]", "YAML has cut the statement here"),
        ("compute: w\n    do: y = x\n      z = y + 1", "start with 'do: |'"),
        ("compute: w\n    do: [y = x]", "write 'do: |'"),
        ("compute: w\n    do: y = x + q", "13:17: unknown name 'q'"),
        ('{compute: w, do: "y = x + q"}', "12:31: unknown name 'q'"),
        ("{compute: w, do: '# nothing'}", "'do' is empty"),
        ("{compute: w, do: y = x}\n  - {repeat: 2, nodes: [{compute: v, do: y = y.T}]}", "created outside"),
        ("{for: {k: range(3000)}, nodes: [{compute: 'w{k}', do: 'y = 1; z = 2'}]}", "limited to 5,000"),
    ],
)  # fmt: skip
def test_statements_that_yaml_has_changed_and_rules_across_nodes(tmp_path, node, message):
    with pytest.raises(SpecError) as caught:
        gpuflow.load(write(tmp_path, f"{HEAD}  - {node}\n"))
    assert message in str(caught.value)


def test_check_gives_hints_for_what_is_likely_not_meant():
    nodes = buffer("n", (), "int32"), buffer("p", (9, 2), "uint8", count="n")

    def hints(text):
        return " ".join(load(*nodes, {"compute": "w", "do": text}, inputs=["p"]).program.hints)

    assert "a difference of uint8 values wraps round" in hints("_ = p - p[0]")
    assert "'q' is created here, and nothing reads it" in hints("q = p")
    assert "'p' stays uint8[9, 2], so int32[9, 2] is fitted back" in hints("p = p.astype(int32) + 1")
    assert "so uint8[2] is fitted back" in hints("p = p[0]")
    assert "has a count, but len goes by its full size, 9" in hints("_ = p.sum() / len(p)")
    assert "has a count, but a negative index or step goes by" in hints("_ = sort(p, 0)[-1]")
    assert not hints("_ = p[:, -1] + p[p > 0][-1]")
    assert not hints("k = 2\np = p * k")
    assert not hints("_ = p.sum(1) + p.max(axis=0, where=arange(9)[:, None] < n)[0] - 1.0")


ATOMS = [
    *"xipcbem" * 3,
    "0", "1", "-1", "2", "3", "0.5", "1j", "True", "None", "...", "inf", "nan", "2**70", "1e999",
    "(2, 3)", "(2, 2)", "[1.5]", "[]", "[[1], [2, 3]]", "[x, x]", "float16", "bool", "uint64", "'crop'",
    "'edge'", "b''", "np", "list",
]  # fmt: skip
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in [*"+-*/%@&<", "//", "**", "<<", "==", "and", "or", "in"]),
    "-{}", "~{}", "(not {})", "({} if {} else {})", "{}[{}]", "{}[{}:{}]", "{}[:{}]", "{}[::{}, {}]",
    "{}[:, :{}]", "({}, {})", "({}).T", "({}).shape", "({}).sum({})", "({}).astype({})",
    "({}).reshape({}, {})", "({}).max({})", "float32({})", "(*{},)",
]  # fmt: skip
KEYWORDS = [
    "axis", "keepdims", "where", "dtype", "n", "s", "size", "found", "classes", "fit", "fill", "mode",
    "constant_values", "norm", "initial", "ddof", "ord", "k", "endpoint", "nan", "sparse", "axes",
]  # fmt: skip


def scribble(chooser, depth):
    if depth == 0 or chooser.random() < 0.25:
        return chooser.choice(ATOMS)
    if chooser.random() < 0.5:
        form = chooser.choice(FORMS)
    else:
        keywords = [f"{chooser.choice(KEYWORDS)}={{}}"] * (chooser.random() < 0.3)
        arguments = ["{}"] * chooser.choice([1, 1, 2, 2, 3, 4]) + keywords
        form = f"{chooser.choice(list(FUNCTIONS))}({', '.join(arguments)})"
    return form.format(*(scribble(chooser, depth - 1) for _ in range(form.count("{}"))))


class Written(Exception):
    """The kernels' source is complete."""


def test_any_text_gives_kernels_or_a_located_error(monkeypatch):
    def stop(kernels, arch):
        raise Written

    monkeypatch.setattr(source, "compile_all", stop)  # the other tests compile
    shapes = {"x": (4, 6), "i": (), "p": (2, 8, 3), "c": (6,), "b": (3, 4), "e": (0, 4), "m": (3,)}
    types = "float32", "int32", "uint8", "complex64", "float16", "int64", "bool"
    nodes = [buffer(name, shape, dtype) for (name, shape), dtype in zip(shapes.items(), types, strict=True)]
    chooser, accepted = random.Random(0), 0
    for _ in range(tries := 500 * int(os.environ.get("GPUFLOW_TEST_SEEDS", 4))):
        left = chooser.choice(
            ["y ="] * 6 + ["y, z =", f"{scribble(chooser, 1)} =", f"x[{scribble(chooser, 1)}] +="]
        )
        text = f"{left} {scribble(chooser, chooser.randint(1, 2))}"
        if chooser.random() < 0.1:
            at = chooser.randrange(len(text))
            text = (
                text[:at]
                + chooser.choice("(){}[]:,.'\"\\\n\t\r\0#é\udc80=")
                + text[at + chooser.randint(0, 1) :]
            )
        try:
            with contextlib.suppress(Written):
                load(
                    *nodes,
                    {"compute": "w", "do": text},
                    inputs=list(shapes),
                    outputs=["y" if left[0] == "y" else "x"],
                    params={"list": [1, 2]},
                )
            accepted += 1
        except GpuflowError as error:
            assert error.location, text
        except Exception as error:
            raise AssertionError(text) from error
    assert accepted > tries / 10
