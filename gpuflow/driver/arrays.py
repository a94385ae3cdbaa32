"""Results in GPU memory, which a DLPack consumer may also ask to have copied."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpuflow.dlpack import DeviceArray
from gpuflow.driver.api import call, cu
from gpuflow.driver.device import context
from gpuflow.driver.memory import Allocation


class GpuArray(DeviceArray):
    """Its strides are not negative."""

    def _copied(self, to_host: bool, stream: int | None) -> DeviceArray:
        """Behind the work on the consumer's stream, which may have written to the result."""
        assert self.device is not None
        stream = stream if stream and stream > 0 else cu.CU_STREAM_LEGACY
        start, end = byte_bounds(self.tensor.numpy()) if self.tensor.nbytes else (0, 0)
        gpu, nbytes = context(self.device), end - start
        owner = np.empty(nbytes, np.uint8) if to_host else Allocation(gpu, "device", nbytes)
        address = owner.address if isinstance(owner, Allocation) else owner.ctypes.data
        if nbytes:
            with gpu:
                call(cu.cuMemcpyAsync, address, start, nbytes, stream)
                call(cu.cuStreamSynchronize, stream)
        tensor = self.tensor._replace(address=address)
        return DeviceArray(tensor, None if to_host else self.device, owner)
