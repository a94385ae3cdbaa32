"""Inputs that the caller lends, in pinned or GPU memory, in place of a copy in the staging."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.transfers import Upload
from gpuflow.backends.protocol import Loan
from gpuflow.dlpack import Borrowed
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import pinned_empty
from gpuflow.errors import InputError
from gpuflow.tensor import Tensor


def wrong_device(name: str, found: int | None, ordinal: int) -> InputError:
    return InputError(f"input '{name}' is on GPU {found}, but the pipeline runs on GPU {ordinal}")


class Loans:
    """Of one slot. ``graphs`` has the graph of each upload that is in one; ``main`` is for the rest."""

    def __init__(self, uploads: Mapping[str, Upload], graphs: Mapping[str, Any], main: Copies) -> None:
        self._uploads, self._graphs, self._main = uploads, graphs, main
        self._ready = main.resources.event()
        #: False only while every upload is known to come from its staging.
        self.any = False

    def apply(self, loans: Sequence[Loan]) -> None:
        """Sets every upload afresh, so that nothing is left of an earlier item's, however that ended."""
        self.any = True
        for each in self._uploads.values():
            each.loans.clear()
        for loan in loans:
            upload = self._uploads.get(loan.name)
            if isinstance(loan.source, Borrowed):
                self._await(loan.name, loan.source, upload.stream if upload else self._main.stream)
            if upload:
                upload.lend(loan.source.tensor, loan.place, loan.sparse)
            else:
                self._copy_to_host(loan)
        for name, graph in self._graphs.items():
            self._uploads[name].choose_source(graph)
        self.any = bool(loans)

    def _await(self, name: str, source: Borrowed, stream: Any) -> None:
        if source.device != (ordinal := self._main.resources.device.ordinal):
            raise wrong_device(name, source.device, ordinal)
        call(cu.cuEventRecord, self._ready, source.stream)
        call(cu.cuStreamWaitEvent, stream, self._ready, 0)

    def _copy_to_host(self, loan: Loan) -> None:
        """The buffer itself is in host memory, which may be pageable."""
        if loan.source.device is None:
            loan.place[...] = loan.source.tensor.numpy()
            return
        middle = pinned_empty(loan.place.shape, loan.place.dtype)
        self._main.by_kernel(loan.source.tensor, Tensor.of(middle))()
        call(cu.cuStreamSynchronize, self._main.stream)
        loan.place[...] = middle
