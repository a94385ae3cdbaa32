"""A pipeline, its data and the user's settings: what every tool builds its own machines from."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpuflow import ops
from gpuflow.backends.protocol import Instrument, Machine
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Item
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.opening import is_stdin, open_inputs
from gpuflow.data.values import Sample
from gpuflow.errors import InputError, notice
from gpuflow.pipeline import Pipeline
from gpuflow.plan.options import Options
from gpuflow.runtime import machines, tuned
from gpuflow.runtime.inputs import Defaults

_HELD_BYTES = 256 * 2**20
_HELD_ITEMS = 10_000


@dataclass(frozen=True, eq=False)
class Workload:
    pipeline: Pipeline
    #: The GPU, or None for the CPU back end.
    ordinal: int | None = None
    options: Options = field(default_factory=Options)
    #: ``--input`` and ``--items``.
    sources: Mapping[str, str] = field(default_factory=dict)
    items: int | None = None
    decode: str = "auto"
    every: int = 1
    recursive: bool = False
    #: Which of the pipeline's buckets is studied.
    bucket: int = -1

    @functools.cached_property
    def whole(self) -> ops.Program:
        """As written, for the chosen device, and with all its buckets."""
        own = self.pipeline.program
        target = own.target if self.ordinal is None else machines.target_of(self.ordinal)
        return own if target == own.target else self.pipeline.lower(target)

    @property
    def program(self) -> ops.Program:
        return self.whole.each_bucket[self.bucket]

    @functools.cached_property
    def as_run(self) -> tuple[ops.Program, Options]:
        """What ``gpuflow run`` would use: with tuned settings, if there are any."""
        pipeline = self.pipeline
        program, options = tuned.apply(pipeline.path, self.whole, self.options, self.ordinal, pipeline.lower)
        return program.each_bucket[self.bucket], options

    def machine(
        self,
        program: ops.Program,
        options: Options,
        instrument: Instrument | None = None,
        shuffle: int | None = None,
    ) -> Machine:
        """The caller closes it. ``shuffle`` has no effect on a GPU."""
        if self.ordinal is None:
            return machines.cpu_machine(program, options, shuffle, instrument)
        return machines.cuda_machine(program, options, self.ordinal, instrument=instrument)

    @contextlib.contextmanager
    def once(self, repeats: int) -> Iterator[Iterator[Item]]:
        """Each item once, on the host. Without ``--items``, single or default data is repeated."""
        with self._open(repeats) as inputs:
            yield inputs.items(numbered=self.program.draws)

    @contextlib.contextmanager
    def endless(self) -> Iterator[Iterator[Item]]:
        """The items, over and over. Files are read again each time."""
        if self.reads_stdin:
            yield itertools.cycle(self._piped)
            return
        with contextlib.closing(self.decoder), self._open(sys.maxsize) as inputs:
            if inputs.count:
                yield inputs.items(itertools.repeat(inputs.span), self.decoder)
            else:
                yield itertools.chain.from_iterable(
                    inputs.items(None, self.decoder) for _ in itertools.count()
                )

    @functools.cached_property
    def decoder(self) -> Decoder:
        """That of `endless`."""
        return machines.decoder(self.decode, [self.ordinal])

    @property
    def has_video(self) -> bool:
        with self._open(1) as inputs:
            return inputs.timed

    @property
    def reads_stdin(self) -> bool:
        return any(map(is_stdin, self.sources.values()))

    @functools.cached_property
    def _piped(self) -> list[Item]:
        held: list[Item] = []
        room = _HELD_BYTES
        with self.once(1) as items:
            for item in itertools.islice(items, _HELD_ITEMS):
                held.append(item)
                room -= sum(it.array.nbytes for it in item.values() if isinstance(it, Sample))
                if room < 0:
                    break
        if not held:
            raise InputError("stdin holds no item; at least one is needed")
        notice(f"stdin cannot be read twice, so its first {len(held):,} items are kept and repeated")
        return held

    def _open(self, repeats: int) -> Inputs:
        program = self.program
        ports = program.input_ports
        inputs = open_inputs(self.sources, ports, self.items, self.every, self.recursive)
        Defaults(program).require(name for name in program.inputs if name not in self.sources)
        if inputs.count == 0:
            raise InputError("the input holds no item; at least one is needed")
        return inputs if inputs.many else open_inputs(self.sources, ports, repeats)
