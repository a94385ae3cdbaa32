"""Seeded programs of random statements, with what NumPy makes of them from top to bottom."""

import contextlib
import operator
import random

import numpy as np

from gpuflow.tensor import DTYPES
from tests.compute.harness import NUMPY
from tests.compute.oracle import NARROW, Known, cast, combined, specials
from tests.support import buffer

SHAPES = [(), (0, 4), (7,), (4, 3), (12, 12), (5, 1, 6), (3, 17, 2), (16, 40), (66, 64), (4099,)]
TYPES = [dtype for dtype in DTYPES.values() if dtype.kind != "c"] + [DTYPES["float32"], DTYPES["int32"]] * 4
OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "^": operator.xor, ">>": operator.rshift, "<": operator.lt, "==": operator.eq,
}  # fmt: skip


def kind(dtype):
    return 2 if "float" in dtype.name else int(dtype.kind != "b")


class Program:
    """With ``exact``, it has only steps whose every bit NumPy fixes; otherwise its values are a guide."""

    def __init__(self, seed, statements=14, exact=True):
        self.random, self.exact = random.Random(seed), exact
        numbers = np.random.default_rng(seed)
        shapes = self.random.sample(SHAPES, 2) * 2
        self.inputs, self.nodes = {}, []
        for number, shape in enumerate(shapes):
            dtype = self.random.choice(TYPES)
            self.inputs[f"x{number}"] = specials(dtype, numbers, int(np.prod(shape))).reshape(shape)
            padding = {"pad_to": [self.random.choice([1, 4, 5]) for _ in shape]} if number == 1 else {}
            self.nodes.append(buffer(f"x{number}", shape, dtype.name, **padding))
        self.values = {name: data.copy() for name, data in self.inputs.items()}
        self.weak = set()
        for number in range(statements):
            while True:
                with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
                    self.add(
                        number,
                        self.random.choice(
                            [self.create] * 3 + [self.update] * 2 + [self.copy, self.scatter]
                        )(),
                    )
                    break
        self.outputs = [name for name in self.values if self.random.random() < 0.5] or list(self.values)

    def add(self, number, step):
        if isinstance(step, list):
            self.nodes += step
        elif "do" in self.nodes[-1] and self.random.random() < 0.5:
            self.nodes[-1]["do"] += f"\n{step}"
        else:
            self.nodes.append({"compute": f"step{number}", "do": step})

    def name(self):
        return self.random.choice([*self.values, *list(self.values)[-2:] * 3])

    def create(self):
        value = self.expression(self.random.randint(1, 3))
        name = self.random.choice(
            [f"t{len(self.values)}", *(it for it in list(self.values)[-1:] if it[0] == "t")]
        )
        self.values[name] = value.assigned()
        (self.weak.add if value.weak else self.weak.discard)(name)
        return f"{name} = {value.text}.copy()"

    def copy(self):
        """Another kind of node, which fusion has to stop at."""
        source, name = self.name(), f"c{len(self.values)}"
        self.values[name] = self.values[source].copy()
        return [{"allocate": name, "like": source}, {"copy": f"to_{name}", "from": source, "to": name}]

    def update(self):
        target = self.values[name := self.name()]
        text, index = self.index(target.shape) if self.random.random() < 0.7 else ("...", ...)
        place = Known.of(f"{name}[{text}]", target[index])
        value, sign = self.fitting(place.data.shape, 2, name), self.random.choice(["", "", "+", "*"])
        if name in self.weak and value.dtype == np.float64 and not value.weak:
            raise TypeError  # that would change what the statements above have made of it
        result = combined("", OPERATORS[sign], place, value) if sign else value
        if kind(result.dtype) > kind(target.dtype):
            raise TypeError
        target[index] = cast(result.data, target.dtype)
        return f"{place.text} {sign}= {value.text}"

    def scatter(self):
        target = self.values[name := self.name()]
        if name in self.weak or not (target.ndim and target.size) or target.dtype in NARROW:
            raise TypeError
        keys = self.expression(1, name)
        if not (0 < keys.data.size * target[0].size < 10**5):
            raise ValueError
        index = cast(keys.data, np.dtype("int8")).ravel().astype(np.int64) % (2 * len(target)) - len(target)
        text = f"int64(int8({keys.text}).ravel()) % {2 * len(target)} - {len(target)}"
        value = self.converted(self.fitting((len(index), *target.shape[1:]), 1, name), 0, target.dtype)
        way = self.random.choice(["set", "mask", "maximum", "minimum", *["add"] * (kind(target.dtype) < 2)])
        if way == "mask":
            target[target[::-1] > target] = 1
            return f"{name}[{name}[::-1] > {name}] = 1"
        if way == "set":
            target[index] = value.data.copy()
            return f"{name}[{text}] = {value.text}"
        with np.errstate(all="ignore"):
            getattr(np, way).at(target, index, np.broadcast_to(value.data, target[index].shape).copy())
        return f"{way}.at({name}, {text}, {value.text})"

    def index(self, shape):
        items = []
        for length in shape:
            cut = min(self.random.randint(1, 2), length)
            options = [
                slice(None),
                slice(cut, None),
                slice(-cut or None),
                slice(None, None, self.random.choice([-1, 2, -3])),
            ]
            items.append(self.random.choice(options * 2 + [-1] * bool(length)))
        spelt = (it if it == -1 else f"{it.start or ''}:{it.stop or ''}:{it.step or ''}" for it in items)
        return ", ".join([*map(str, spelt), "..."]), (*items, ...)

    def fitting(self, shape, depth, favourite=None):
        """Something that broadcasts to the shape."""
        for _ in range(40):
            value = self.expression(self.random.randint(0, depth), favourite)
            with contextlib.suppress(ValueError):
                if np.broadcast_shapes(value.data.shape, shape) == shape and (value.data.ndim or not _ % 8):
                    return value
        raise ValueError

    def expression(self, depth, favourite=None):
        if not depth:
            name = favourite if favourite and self.random.random() < 0.6 else self.name()
            return Known.of(name, self.values[name], name in self.weak)
        x = self.expression(depth - 1, favourite)
        steps = (
            [self.binary] * 4
            + [self.layout] * 3
            + [self.unary, self.converted, self.reduced, self.centred]
            + [self.ordered] * 2
        )
        with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError), np.errstate(all="ignore"):
            return self.random.choice(steps)(x, depth - 1)
        return x

    def binary(self, x, depth):
        sign, y = self.random.choice(list(OPERATORS)), self.fitting(x.data.shape, depth)
        if self.random.random() < 0.2:
            return combined(
                f"({x.text} {sign} {(y := self.random.choice([3, 0.75]))})", OPERATORS[sign], x, y
            )
        if {x.dtype.kind, y.dtype.kind} == {"i", "u"} and sign in ("<", "=="):
            return Known.of(f"({x.text} {sign} {y.text})", OPERATORS[sign](x.data, y.data))
        if self.random.random() < 0.2:
            chosen = combined(f"where({y.text} > 1, {x.text}, {y.text})", lambda a, b: a + b, x, y)
            return chosen._replace(
                data=np.where(y.data > 1, *(it.data.astype(chosen.data.dtype) for it in (x, y)))
            )
        return combined(f"({x.text} {sign} {y.text})", OPERATORS[sign], x, y)

    def unary(self, x, depth):
        name = self.random.choice(["abs", "sqrt", "floor", "isnan"] + ["exp", "tanh"] * 2 * (not self.exact))
        return combined(f"{name}({x.text})", getattr(np, name), x)

    def ordered(self, x, depth):
        axis = self.random.choice(range(x.data.ndim))
        form = self.random.choice([
            "sort({0}, {1})", "argsort({0}, {1}, kind='stable')", "maximum.accumulate({0}, {1})",
            "diff({0}, axis={1})", "sliding_window_view({0}, 2, {1})",
            "minimum.reduceat({0}, [0, 2, 1], {1})",
            "searchsorted(sort({0}.ravel()), {0})",
        ])  # fmt: skip
        data = np.array(eval(form.format("x", axis), NUMPY | {"x": x.data}))
        is_index = form.startswith(("argsort", "searchsorted"))
        return Known(
            form.format(x.text, axis), data, data.dtype if is_index else x.dtype, x.weak and not is_index
        )

    def converted(self, x, depth, dtype=None):
        dtype = self.random.choice(TYPES) if dtype is None else dtype
        return Known.of(f"{x.text}.astype({dtype.name})", cast(x.data, dtype))

    def layout(self, x, depth):
        text, index = self.index(x.data.shape)
        form, function = self.random.choice([
            (f"{{0}}[{text}]", lambda it: it[index]), (f"{{0}}[{text}]", lambda it: it[index]),
            ("{0}.T", np.transpose), ("{0}.reshape(-1)", np.ravel), ("{0}[None]", lambda it: it[None]),
            ("roll({0}, 3)", lambda it: np.roll(it, 3)), ("pad({0}, (1, 0))", lambda it: np.pad(it, (1, 0))),
            ("{0}.reshape(2, -1)", lambda it: it.reshape(2, -1)),
            ("concatenate([{0}, {0}[::-1]], -1)", lambda it: np.concatenate([it, it[::-1]], -1)),
        ])  # fmt: skip
        return Known(form.format(x.text), np.asarray(function(x.data)), x.dtype, x.weak)

    def reduced(self, x, depth, keepdims=False):
        names = ["min", "max", "argmax", "any"] + ["sum", "cumsum"] * 2 * (
            kind(x.dtype) < 2 or not self.exact
        )
        name, axis = self.random.choice(names), self.random.choice([None, *range(x.data.ndim)])
        keywords = {"axis": axis} | ({"keepdims": keepdims} if name != "cumsum" else {})
        data = np.asarray(getattr(np, name)(x.data, **keywords))
        text = f"{name}({x.text}, {', '.join(f'{key}={value}' for key, value in keywords.items())})"
        dtype = x.dtype if x.dtype in NARROW and data.dtype == np.float32 else data.dtype
        return Known(text, data, dtype, x.weak and dtype == np.float64)

    def centred(self, x, depth):
        each = self.reduced(x, depth, keepdims=True)
        return combined(f"({x.text} + {each.text})", operator.add, x, each)
