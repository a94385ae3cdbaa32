"""Seeded random pipelines, each with a NumPy program that runs its nodes from top to bottom."""

import random

import numpy as np

from tests.support import buffer, fold, mix, write

ROWS, COLUMNS = 4, 16


class RandomPipeline:
    """With a ``folder``, for the pipelines that it uses, it also has conditions and swaps."""

    def __init__(self, seed, nodes=24, delay=0, folder=None, depth=0):
        self.folder, self.indexes = folder, []
        self.random = random.Random(seed)
        self.delay = delay
        self.inputs, self.state = ["in0", "in1"], ["state0", "state1"]
        self.names = [*self.inputs, *self.state, *(f"t{index}" for index in range(6))]
        self.defined = {name: np.full((ROWS, COLUMNS), name[0] != "t") for name in self.names}
        self.labels = []
        self.memory = {
            name: self.random.choice(["device"] * 5 + ["mapped", "managed"]) for name in self.names
        }
        buffers = [
            buffer(
                name, (ROWS, COLUMNS), memory=self.memory[name], **({"init": 7} if name in self.state else {})
            )
            for name in self.names
        ]
        body, self.actions = self.block(nodes, depth)
        self.outputs = [
            name for name in self.names if self.defined[name].all() and self.random.random() < 0.7
        ]
        self.spec = {"version": 1, "inputs": self.inputs, "outputs": self.outputs, "nodes": buffers + body}

    def block(self, count, depth):
        nodes, actions = [], []
        while len(nodes) < count:
            makers = [self.mix] * 5 + [self.fold, self.copy, self.copy, self.fill]
            if depth < 2 and self.random.random() < 0.05:
                node, action = self.repeat(depth)
            elif self.folder and depth < 3 and self.random.random() < 0.25:
                node, action = self.random.choice([self.branch, self.loop, self.use])(depth)
            elif made := self.random.choice(makers)(f"n{len(self.labels)}"):
                node, action = made
                if self.labels and self.random.random() < 0.1:
                    node["after"] = [self.random.choice(self.labels)]
                if self.random.random() < 0.1:
                    node["stream"] = self.random.choice("ab")
                self.labels.append(f"n{len(self.labels)}")
            else:
                continue
            nodes.append(node)
            actions.append(action)
        return nodes, actions

    def pick(self, rows, columns, readable):
        """A region, as a buffer's name, its index and its text."""
        for _ in range(20):
            name = self.random.choice(self.names)
            index = tuple(
                self.span(*sizes) for sizes in ((rows, ROWS, columns < COLUMNS), (columns, COLUMNS, True))
            )
            if not readable or self.defined[name][index].all():
                return name, index, f"{name}[{', '.join(f'{s.start}:{s.stop}:{s.step}' for s in index)}]"
        return None

    def span(self, length, whole, may_skip):
        step = 2 if may_skip and 2 * length <= whole and self.random.random() < 0.3 else 1
        start = self.random.randint(0, whole - (length - 1) * step - 1)
        return slice(start, start + (length - 1) * step + 1, step)

    def operands(self, rows, columns, reads, updates=False):
        """Regions to read, then one to write that overlaps none of them."""
        picks = [self.pick(rows, columns, readable) for readable in [True] * reads + [updates]]
        if None in picks:
            return None
        name, index, _ = picks[-1]
        written = np.zeros((ROWS, COLUMNS), bool)
        written[index] = True
        if any(other == name and written[place].any() for other, place, _ in picks[:-1]):
            return None
        self.defined[name][index] = True
        return picks

    def cycles(self):
        return self.random.choice([0, 0, self.delay])

    def mix(self, label):
        rows, salt = self.random.choice([1, 2, ROWS, ROWS]), self.random.getrandbits(32)
        written, salt_in = self.scalar() if self.folder and salt % 2 else (salt, lambda arrays: salt)
        if picks := self.operands(rows, COLUMNS, 2):
            node = mix(label, *(text for *_, text in picks), rows * COLUMNS, written, self.cycles())

            def act(arrays):
                self.action(picks, lambda a, b, out: 3 * a + (b ^ np.uint32(salt_in(arrays))))(arrays)

            return node, act

    def fold(self, label):
        rows = self.random.choice([1, 2, ROWS])
        if picks := self.operands(rows, COLUMNS, 1, updates=True):
            node = fold(label, *(text for *_, text in picks), rows * COLUMNS, self.cycles())
            return node, self.action(picks, lambda a, total: 31 * total + a)

    def copy(self, label):
        if picks := self.operands(self.random.randint(1, ROWS), self.random.choice([1, 5, 8, COLUMNS]), 1):
            return {"copy": label, "from": picks[0][2], "to": picks[1][2]}, self.action(
                picks, lambda a, out: a
            )

    def fill(self, label):
        value = self.random.getrandbits(32)
        if picks := self.operands(self.random.randint(1, ROWS), self.random.choice([3, COLUMNS]), 0):
            return {"copy": label, "fill": value, "to": picks[0][2]}, self.action(picks, lambda out: value)

    def repeat(self, depth):
        times = self.random.randint(1, 3)
        nodes, actions = self.block(self.random.randint(1, 4), depth + 1)
        return {"repeat": times, "nodes": nodes}, lambda arrays: [act(arrays) for act in actions * times]

    def scalar(self):
        """An element or a loop's index, as text and as a function of the arrays."""
        if self.indexes and self.random.random() < 0.5:
            index = self.random.choice(self.indexes)
            return index, lambda arrays: arrays[index]
        name = self.random.choice([name for name in self.names if self.defined[name].any()])
        row, column = self.random.choice(np.argwhere(self.defined[name]).tolist())
        return f"{name}[{row}, {column}]", lambda arrays: arrays[name][row, column]

    def condition(self):
        (text, value), divisor = self.scalar(), self.random.choice([2, 3])
        return f"{text} % {divisor} > 0", lambda arrays: value(arrays) % divisor > 0

    def optional_block(self, depth):
        """Also gives what is defined after it, and puts back what was before."""
        before = {name: mask.copy() for name, mask in self.defined.items()}
        nodes, actions = self.block(self.random.randint(0, 3), depth + 1)
        after, self.defined = self.defined, before
        return nodes, actions, after

    def branch(self, depth):
        text, test = self.condition()
        (nodes, then, one), (others, otherwise, two) = self.optional_block(depth), self.optional_block(depth)
        self.defined = {name: one[name] & two[name] for name in self.names}
        node = {"if": text, "nodes": nodes, "else": others}
        return node, lambda arrays: [act(arrays) for act in (then if test(arrays) else otherwise)]

    def loop(self, depth):
        times, index = self.random.randint(1, 5), f"i{self.random.getrandbits(32)}"
        tests = {key: self.condition() for key in ("while", "until") if self.random.random() < 0.4}
        self.indexes.append(index)
        nodes, actions, after = self.optional_block(depth)
        self.indexes.pop()
        if "while" not in tests:
            self.defined = after
        whole = [name for name in self.names if after[name].all() and self.memory[name] == "device"]
        swaps = [self.random.sample(whole, 2)] if len(whole) > 1 and self.random.random() < 0.6 else []
        node = {"repeat": times, "index": index, "swap": swaps, "nodes": nodes}
        node |= {key: text for key, (text, _) in tests.items()} | ({"exhausted": "ok"} if tests else {})

        def act(arrays):
            arrays[index] = 0
            while arrays[index] < times and ("while" not in tests or tests["while"][1](arrays)):
                for each in actions:
                    each(arrays)
                for one, other in swaps:
                    arrays[one], arrays[other] = arrays[other], arrays[one]
                arrays[index] += 1
                if "until" in tests and tests["until"][1](arrays):
                    break

        return node, act

    def use(self, depth):
        seed = self.random.getrandbits(32)
        inner, label = RandomPipeline(seed, 3, self.delay, self.folder, depth + 1), f"u{seed}"
        inputs = self.random.choices([name for name in self.names if self.defined[name].all()], k=2)
        outputs = dict(zip(inner.outputs[::-1], self.random.sample(self.names, 2), strict=False))
        for name in outputs.values():
            self.defined[name][...] = True
        path = write(self.folder, inner.spec, f"{label}.yaml")

        def act(arrays):
            own = arrays.setdefault(label, inner.memory_at_start())
            results = inner.run(own, dict(zip(inner.inputs, map(arrays.get, inputs), strict=True)))
            arrays.update({name: results[output] for output, name in outputs.items()})

        return {"use": label, "pipeline": str(path), "inputs": inputs, "outputs": outputs}, act

    @staticmethod
    def action(picks, function):
        def act(arrays):
            views = [arrays[name][index] for name, index, _ in picks]
            views[-1][...] = function(*views)

        return act

    def items(self, count):
        generator = np.random.default_rng(count)
        return [
            {name: generator.integers(0, 2**32, (ROWS, COLUMNS), np.uint32) for name in self.inputs}
            for _ in range(count)
        ]

    def expected(self, items):
        """Each item's outputs, and the state after the last."""
        arrays = self.memory_at_start()
        return [self.run(arrays, item) for item in items], {name: arrays[name] for name in self.state}

    def memory_at_start(self):
        return {name: np.full((ROWS, COLUMNS), 7, np.uint32) for name in self.names}

    def run(self, arrays, item):
        arrays.update({name: data.copy() for name, data in item.items()})
        for act in self.actions:
            act(arrays)
        return {name: arrays[name].copy() for name in self.outputs}
