import contextlib
import itertools
import math
import operator

import numpy as np
import pytest

from gpuflow.tensor import DTYPES
from tests.compute.harness import check, check_numpy, integers, normal
from tests.compute.oracle import NARROW, Known, cast, combined, specials

OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift,
    ">>": operator.rshift, "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le,
    ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
EXACT = (
    "abs",
    "sign",
    "sqrt",
    "floor",
    "ceil",
    "isnan",
    "isinf",
    "isfinite",
    "logical_not",
    "conj",
    "real",
    "imag",
)
ROUNDED = ("exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "angle")
ROUNDED += ("expm1", "sinh", "cosh", "square")
PAIRED = ("minimum", "maximum", "mod", "logical_and", "logical_or", "logical_xor")
REAL = [name for name, dtype in DTYPES.items() if dtype.kind != "c"]


def samples(names, count=301):
    random = np.random.default_rng(0)
    return {f"{side}_{name}": specials(DTYPES[name], random, count) for name in names for side in "ab"}


def cases_of(wanted):
    """Those of ``(text, function, *operands)`` that NumPy has."""
    cases = {}
    for case in wanted:
        with contextlib.suppress(TypeError):
            cases[case[0]] = combined(*case).assigned()
    return cases


@pytest.mark.parametrize("names", [REAL[:5], REAL[5:9], REAL[9:]], ids=["signed", "unsigned", "floats"])
def test_operators_and_exact_functions_give_numpys_values(backend, names):
    arrays, wanted = samples(names), []
    for name in names:
        a, b = (Known.of(f"{side}_{name}", arrays[f"{side}_{name}"]) for side in "ab")
        wanted += [(f"{a.text} {sign} {b.text}", it, a, b) for sign, it in OPERATORS.items()]
        wanted += [(f"{it}({a.text}, {b.text})", getattr(np, it), a, b) for it in PAIRED]
        wanted += [(f"-{a.text}", operator.neg, a), (f"~{a.text}", operator.inv, a)]
        wanted += [(f"{it}({a.text})", getattr(np, it), a) for it in EXACT]
    cases = cases_of(wanted)
    assert len(cases) > 20 * len(names)
    check(backend, arrays, cases)


def test_other_functions_are_within_rounding_of_numpys(backend):
    names = ["uint8", "float32", "float64", "complex64", "complex128"]
    arrays, wanted = samples(names), []
    for name in names:
        a, b = (Known.of(f"{side}_{name}", arrays[f"{side}_{name}"]) for side in "ab")
        functions = ROUNDED + EXACT * ("complex" in name)
        functions += ("arcsin", "arccos", "arctan") * ("complex" not in name)
        wanted += [(f"{it}({a.text})", getattr(np, it), a) for it in functions]
        wanted += [(f"{it}({a.text}, {b.text})", getattr(np, it), a, b) for it in ("arctan2", "hypot")]
        wanted += [(f"{a.text} {it} {b.text}", OPERATORS[it], a, b) for it in ("+", "-", "*", "/", "==")]
        wanted += [(f"{a.text} ** {b.text}", operator.pow, a, b)]
        wanted += [(f"{a.text} ** {it}", operator.pow, a, it) for it in (2, 0.5, 3, -1.0)]
    with np.errstate(all="ignore"):
        x = arrays["a_float32"]
        own = {
            "erf(a_float32)": np.float32(list(map(math.erf, x))),
            "erfc(a_float32)": np.float32(list(map(math.erfc, x))),
            "sigmoid(a_float32)": 1 / (1 + np.exp(-x)),
        }
    check(backend, arrays, cases_of(wanted) | own, tolerance=2e-5)


def test_every_cast(backend):
    arrays = {name: data for name, data in samples(DTYPES, 97).items() if name[0] == "a"}
    cases = {
        f"{name}.astype({dtype.name})": cast(Known.of(name, data).data, dtype)
        for (name, data), dtype in itertools.product(arrays.items(), DTYPES.values())
    }
    check(backend, arrays, cases)


def test_each_pair_of_dtypes_promotes_as_in_numpy_but_keeps_to_a_narrower_float(backend):
    arrays = {name: data for name, data in samples(DTYPES, 33).items() if name[0] == "a"}
    known = [Known.of(*pair) for pair in arrays.items()]
    wanted = [(f"{a.text} + {b.text}", operator.add, a, b) for a, b in itertools.combinations(known, 2)]
    wanted += [(f"{a.text} * {weak}", operator.mul, a, weak) for a in known for weak in (3, 0.1)]
    cases = cases_of(wanted)
    assert cases["a_int32 + a_float16"].dtype == cases["a_uint8 * 0.1"].dtype == np.float32
    assert cases["a_int8 + a_bfloat16"].dtype == NARROW[1]
    check(backend, arrays, cases)


def test_integers_compare_exactly_across_their_ranges(backend):
    arrays = samples(["int64", "uint64", "uint8"])
    texts = [
        "a_int64 < b_uint64",
        "a_uint64 == b_int64",
        "a_uint64 >= b_int64",
        "a_uint8 < 300",
        "-1 >= a_uint8",
    ]
    check_numpy(backend, arrays, [*texts, "a_uint64 > -1", "clip(a_uint8, -5, 300)", "a_uint8 - [1]"])


def test_numbers_and_lists_of_floats_are_weak(backend):
    arrays = {"h": normal(5, 3, dtype=np.float16), "d": normal(5, 3, dtype=np.float64)}
    arrays |= {"p": integers(5, 3, low=0, high=256, dtype=np.uint8), "x": normal(40)}
    h, d, p, x = arrays.values()
    gains, long = [0.229, 0.224, 0.225], [0.5 * it for it in range(40)]
    cases = {
        f"p / 255 / {gains}": p.astype(np.float32) / 255 / np.float32(gains),
        f"h * {gains} + 1": (h * np.float32(gains) + 1).astype(np.float16),
        f"d * (1 / {gains})": d * (1 / np.array(gains)),
        "d / sqrt(2) * pi": d / math.sqrt(2) * math.pi,
        f"x + {long}": x + np.float32(long),
        "x * [[1], [2]]": x * np.float32([[1], [2]]),
        "x * 1j": x * 1j,
        "1.5": np.float64(1.5),
        "2 ** 40 // 3": np.int64(2**40 // 3),
        "float64(0.1)": np.float64(0.1),
        "[0.5, inf, -inf, nan]": np.float64([0.5, np.inf, -np.inf, np.nan]),
    }
    check(backend, arrays, cases)


def test_narrow_floats_are_rounded_only_by_astype_and_assignment(backend):
    h = np.float16([2048, 60000, 0.1])
    cases = {
        "h + 1 + 1": np.float16([2050, 60000, 2.1]),
        "(h + 1).astype(float16) + 1": np.float16([2048, 60000, 2.1]),
        "h * 4 / 8": h / 2,
    }
    check(backend, {"h": h}, cases)


def test_choices_rounding_and_logic_on_scalars(backend):
    arrays = {"x": 5 * normal(4, 9), "i": integers(9), "s": np.array(3, np.int32), "z": np.array(0, np.int32)}
    texts = [
        "where(x > 0, x, 0)", "where(i, 1, 2)", "clip(x, -1, 2)", "x.clip(max=1)", "clip(i, None, 3)",
        "round(x)", "x.round(1)", "round(i)", "round(i, -1)", "i ** 3", "i ** s", "np.abs(x)",
        "s and z", "z or s", "s > 1 and z < 1", "not s", "1 < s < 4", "x if s else -x", "x.real + x.imag",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)
    x = arrays["x"]
    check(backend, arrays, {"min(x, 1)": np.minimum(x, 1), "max(x, 0, x[0])": np.maximum(x, 0).clip(x[0])})


def test_dividing_samples_by_constants_gives_numpys_bits(backend):
    x = np.arange(-(2**15), 2**15).astype(np.int16)
    steps = [
        "/ 255", "/ -3", "* -1.0 / 7", "* -1.0 / -7", "/ 1.9999999", "/ 3e-38", "/ 3e38",
        "/ 60001 / 60001 / 60001 / 60001", "/ 2e-5 / 2e-5 / 2e-5 / 2e-5", "/ 60001" * 10, "/ 2e-5" * 10,
    ]  # fmt: skip
    texts = [f"x.astype(float32) {step}" for step in steps] + ["(x.astype(float32) / 255 - 0.485) / 0.229"]
    signs_of_zero = [f"1 / ({text})" for text in texts[:4]]
    check_numpy(backend, {"x": x}, texts + signs_of_zero)
