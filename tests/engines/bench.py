"""The back end's side of the contract with engines, on the CPU or on GPU 0."""

import contextlib

import numpy as np

from gpuflow.driver.api import call, cu
from gpuflow.engines import registry
from gpuflow.engines.protocol import Request
from gpuflow.tensor import Tensor


class Bench(contextlib.ExitStack):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.arrays = []
        if device is not None:
            call(cu.cuInit, 0)
            call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, device))

    def stream(self):
        if self.device is None:
            return 0
        stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.callback(cu.cuStreamDestroy, stream)
        return int(stream)

    def tensor(self, shape, dtype="float32"):
        array = np.zeros(shape, dtype)
        if self.device is None:
            self.arrays.append(array)
            return Tensor.of(array)
        address = call(cu.cuMemAlloc, max(array.nbytes, 1))
        self.callback(cu.cuMemFree, address)
        tensor = Tensor.dense(int(address), array.shape, array.dtype)
        self.write(tensor, array)
        return tensor

    def write(self, tensor, values):
        array = np.empty(tensor.shape, tensor.dtype)
        array[...] = values
        if self.device is None:
            tensor.numpy()[...] = array
        else:
            call(cu.cuMemcpyHtoD, tensor.address, array.ctypes.data, array.nbytes)
            self.wait()

    def read(self, tensor):
        if self.device is None:
            return tensor.numpy().copy()
        self.wait()
        array = np.empty(tensor.shape, tensor.dtype)
        call(cu.cuMemcpyDtoH, array.ctypes.data, tensor.address, array.nbytes)
        return array

    def wait(self):
        if self.device is not None:
            call(cu.cuCtxSynchronize)

    def load(self, path, engine, inputs, outputs, counted=(), **options):
        typed = [{key: (t.shape, t.dtype) for key, t in tensors.items()} for tensors in (inputs, outputs)]
        model = registry.load_model(Request(path, engine, *typed, frozenset(counted), options), self.device)
        self.callback(model.close)
        return model

    def bind(self, model, inputs, outputs, counts=None):
        stream = self.stream()
        return Launcher(self, model.bind(inputs, outputs, counts or {}, stream), stream)

    def infer(self, path, engine, inputs, outputs, counts=None, **options):
        model = self.load(path, engine, inputs, outputs, counts or (), **options)
        return self.bind(model, inputs, outputs, counts)


class Launcher:
    """Calling it runs one item: from a graph, on another stream than it was recorded on, where it can."""

    def __init__(self, bench, runner, stream):
        self.runner = runner
        self.graph = None
        bench.callback(runner.close)
        runner.warm_up()
        bench.wait()
        if runner.capturable:
            self.replay_stream = bench.stream()
            self.graph = self.record(stream, bench.stream())
            bench.callback(cu.cuGraphExecDestroy, self.graph)
        bench.callback(bench.wait)

    def record(self, stream, origin):
        event = call(cu.cuEventCreate, 0)
        call(cu.cuStreamBeginCapture, origin, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            call(cu.cuEventRecord, event, origin)
            call(cu.cuStreamWaitEvent, stream, event, 0)
            self.runner.enqueue()
            call(cu.cuEventRecord, event, stream)
            call(cu.cuStreamWaitEvent, origin, event, 0)
        finally:
            _, graph = cu.cuStreamEndCapture(origin)
            call(cu.cuEventDestroy, event)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        call(cu.cuGraphDestroy, graph)
        return executable

    def __call__(self):
        if self.graph is None:
            self.runner.enqueue()
        else:
            call(cu.cuGraphLaunch, self.graph, self.replay_stream)
