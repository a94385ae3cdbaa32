"""The part of a job that a cluster's workers do themselves: reading its items, and writing its results."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuflow.data.record import Record, Rows, count_of, merged_spans
from gpuflow.data.sinks.folder import FolderSink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import UsageError
from gpuflow.jobs.pairing import Pairing
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes.ray.cluster import Assignment, RayLanes
from gpuflow.runtime.results import Piece


@dataclass
class Shard:
    """Runs on a worker. Without ``inputs``, the items come from the driver."""

    inputs: Inputs | None
    folders: Sequence[FolderSink]

    def start(self) -> None:
        """Refuses a machine that does not have the files."""
        needed = [
            *map(Path, self.inputs.files[:1] if self.inputs else ()),
            *(it.place.path for it in self.folders),
        ]
        for path in needed:
            if not path.exists():
                raise UsageError(
                    f"the worker on {socket.gethostname()} does not see {path}; inputs and output folders "
                    "must be on a file system that every node has at the same path"
                )

    def run(self, executor: Executor, records: Iterable[Record], send_back: bool) -> Iterator[Piece]:
        with contextlib.ExitStack() as stack:
            items: Iterable[Record] = records
            if self.inputs:
                spans = merged_spans(it.span for it in records)
                items = stack.enter_context(self.inputs).records(
                    spans, executor.lanes.decoder, executor.lanes.unit
                )
            pairing = Pairing(executor.plan.program.draws)
            for origin, piece in pairing.results(executor.pieces(pairing.items(items), raising=False)):
                if not isinstance(piece, Exception):
                    for folder in self.folders:
                        folder.write([Record(origin, piece)])
                    if not send_back:
                        piece = Rows({}, count_of(piece))
                yield piece


def assigned(
    lanes: RayLanes,
    inputs: Inputs,
    spans: Sequence[range],
    folders: Sequence[FolderSink],
    send_back: Callable[[], bool],
) -> Iterator[Record]:
    """Records that tell the workers what to do. Their results are empty once ``send_back`` is false."""
    shard = lanes.share(Shard(inputs if inputs.addressable else None, folders))
    records: Iterable[Record]
    if not inputs.addressable:
        records = inputs.records(spans, lanes.decoder, lanes.unit)
    elif inputs.item_files.paths or not inputs.many:
        records = (Record(inputs.origin(index), {}) for span in spans for index in span)
    else:
        records = (Record(inputs.origin(span.start), Rows({}, len(span))) for span in spans)
    for origin, values in records:
        rows = values if isinstance(values, Rows) else Rows({}, 1, values)
        yield Record(origin, Assignment(rows, origin._replace(kept=None), shard, send_back))
