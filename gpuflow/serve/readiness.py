"""What must be so before a pipeline takes requests: its samples stay apart, and nothing is cold."""

from __future__ import annotations

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from PIL import Image

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.data.values import Encoded, Sample
from gpuflow.errors import GpuflowError, RunError
from gpuflow.ports import Port, is_fitted
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.inputs import Defaults
from gpuflow.runtime.lanes.buckets.lanes import each_bucket
from gpuflow.tools.verify import neighbours
from gpuflow.tools.verify.agreement import Agreement
from gpuflow.tools.verify.probe import Probe, save_state
from gpuflow.tools.workload import Workload

_MOST_TRIAL_SAMPLES = 8
#: Each thread that decodes on a GPU starts a decoder of its own.
_DECODING_THREADS, _JPEGS = 4, 64


def require_apart(workload: Workload) -> None:
    """``verify``'s test of neighbours, in the last bucket that has any."""
    shared = [at for at, it in enumerate(workload.whole.each_bucket) if it.rows > 1]
    if not shared:
        return
    workload = replace(workload, bucket=shared[-1])
    program = workload.as_run[0]
    with contextlib.closing(Probe(workload, program)) as probe:
        items, agreement = _trial_items(program, _MOST_TRIAL_SAMPLES), Agreement(probe.program)
        state = save_state(probe.machine)
        batch = [probe.loaded(items[row % len(items)], row) for row in range(program.rows)]
        for first, again in zip(probe.outcomes(batch, state), probe.outcomes(batch, state), strict=True):
            if not (isinstance(first, Exception) or isinstance(again, Exception)):
                agreement.varying.update(it.name for it in agreement.mismatches([again], [first]))
        for finding in neighbours.find(probe, agreement, items, state):
            raise RunError(f"{finding.message}; a client could get another's data", finding.location)


def _trial_items(program: ops.Program, most: int) -> list[Item]:
    """Default data where it is more than zeros; else numbers from 0 to 1, which suit an index too."""
    defaults, random = Defaults(program), np.random.default_rng(0)

    def sample(name: str, port: Port, row: int) -> Sample:
        if program.endpoints[name].region.buffer.init and defaults.sample(name, row).array.any():
            return defaults.sample(name, row)
        values = random.random(port.shape)
        array = np.asarray(values.round() if port.dtype.kind in "iub" else values).astype(port.dtype)
        return Sample(array, (port.shape[0], port.shape[1]) if is_fitted(port) else None)

    rows = range(min(program.rows, most))
    return [{name: sample(name, port, row) for name, port in program.input_ports.items()} for row in rows]


def warm(executor: Executor) -> None:
    """Runs each slot of each bucket, and starts the decoders. State is as new afterwards."""
    for lanes in each_bucket(executor.lanes):
        program = lanes.plan.program
        # A batch's padding is made up too. Elsewhere, made-up data could keep a kernel going for ever.
        if not (program.batch or all(program.endpoints[it].region.buffer.init for it in program.inputs)):
            continue
        inputs = lanes.prepare(_trial_items(program, 1)[0] if program.batch else {})
        for lane in lanes.lanes if executor.backend == "cuda" else lanes.lanes[:1]:
            failure = None
            lane.fill(inputs, 0)
            try:
                lane.launch(1, False)
            except GpuflowError as error:
                failure = error
            lane.collect(1, failure)
            if lanes.fault:
                raise lanes.fault
    if executor.plan.program.written_state:
        executor.reset()
    for port in executor.plan.program.input_ports.values():
        if port.tokenizer:
            executor.lanes.decoder.tokenise([("", "")], port)
        elif is_fitted(port) and executor.backend == "cuda":
            _decode_jpegs(executor, port)


def _decode_jpegs(executor: Executor, port: Port) -> None:
    mode, size = "RGB" if port.shape[2:] in ((3,), (4,)) else "L", [min(it, 256) for it in port.shape[1::-1]]
    Image.new(mode, (size[0], size[1])).save(file := io.BytesIO(), "JPEG")
    files = [Encoded(file.getvalue(), port.name)] * max(1, min(_JPEGS, (64 << 20) // port.nbytes))
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        list(pool.map(lambda _: executor.lanes.decoder.load(files, port), range(_DECODING_THREADS)))
