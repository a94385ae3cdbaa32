"""Seeded random pipelines, each with a NumPy program that runs its nodes from top to bottom."""

import random

import numpy as np

from tests.support import buffer, fold, mix

ROWS, COLUMNS = 4, 16


class RandomPipeline:
    def __init__(self, seed, nodes=24, delay=0):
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
        body, self.actions = self.block(nodes, depth=0)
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
        if picks := self.operands(rows, COLUMNS, 2):
            node = mix(label, *(text for *_, text in picks), rows * COLUMNS, salt, self.cycles())
            return node, self.action(picks, lambda a, b, out: 3 * a + (b ^ np.uint32(salt)))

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
        arrays = {name: np.full((ROWS, COLUMNS), 7, np.uint32) for name in self.names}
        results = []
        for item in items:
            arrays.update({name: data.copy() for name, data in item.items()})
            for act in self.actions:
                act(arrays)
            results.append({name: arrays[name].copy() for name in self.outputs})
        return results, {name: arrays[name] for name in self.state}
