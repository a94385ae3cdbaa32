"""PyTorch programs and modules. Runners share the weights, and only across buckets their temporaries."""

from __future__ import annotations

import contextlib
import functools
import platform
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuflow.driver import device as devices
from gpuflow.engines import libraries
from gpuflow.engines.arrays import TorchArrays
from gpuflow.engines.binding import Binding, by_name, check_request, require_room
from gpuflow.engines.capture import can_replay
from gpuflow.engines.protocol import FAILED, Request
from gpuflow.engines.torch import cached, reading
from gpuflow.errors import OutOfMemoryError, RunError
from gpuflow.tensor import Tensor

if TYPE_CHECKING:
    from pathlib import Path

    from gpuflow.engines.torch.making import Maker
    from gpuflow.engines.torch.script import Script

#: PyTorch has one setting of TF32 for the process, and a compiled package takes one caller at a time.
_queueing = threading.RLock()


def load(request: Request, device: int | None) -> TorchModel:
    return TorchModel(request, device)


class TorchModel:
    def __init__(self, request: Request, device: int | None) -> None:
        self.torch = torch = libraries.require_torch(f"running {request.name}", device)
        self._request, self._ordinal = request, device
        self._device = torch.device("cpu" if device is None else f"cuda:{device}")
        compiles = request.options.get("compile", False)
        self.engine = f"torch {torch.__version__}{', compiled' * compiles}"
        self.info = cached.tensors_of(request)
        shapes = check_request(request, self.info)
        if not request.source:
            reading.output_shapes(request.model, self.info, shapes)
        #: By stream. The runners of all buckets that share one never run at once, and share temporaries too.
        self.arrays: dict[tuple[int, bool], TorchArrays] = {}
        self.is_shared = bool(request.each_shape)
        self._run: Callable[..., Sequence[Any]] | None
        try:
            self.script, self._run = self._compiled() if compiles else self._interpreted()
        except RuntimeError as error:
            raise self.failure(error) from error
        if device is not None:
            torch.cuda.current_stream(device).synchronize()
        self.guards = self.script.guards
        names = by_name(request.outputs, self.info.outputs, "output", request.name)
        self._outputs = [*(it for it in names if it != FAILED), *[FAILED] * self.script.flags_failures]

    def _interpreted(self) -> tuple[Script, Callable[..., Sequence[Any]]]:
        from gpuflow.engines.torch.script import Script

        request, on_gpu = self._request, self._ordinal is not None
        if request.source and request.source.function:
            script = cached.maker(request, self._device.type, on_gpu).script
        else:
            path = cached.file(
                request, self._device.type, on_gpu, "script.pt", lambda it, to: it.write_script(to)
            )
            script = Script.load(path)
        if on_gpu:
            self._require_room(script.nbytes)
            script = script.to(self._device)
        return script, functools.partial(script.function(), script.constants, self._device)

    def _compiled(self) -> tuple[Script, Callable[..., Sequence[Any]]]:
        from gpuflow.engines.torch.script import Script

        torch, ordinal = self.torch, self._ordinal
        processor = platform.machine(), torch.backends.cpu.get_cpu_capability()
        gpu = None if ordinal is None else (devices.device(ordinal).name, torch.version.cuda, ordinal)

        def write(made: Maker, path: Path) -> None:
            self._require_room(made.script.nbytes)
            made.write_package(path, self._device)

        tf32 = self._request.options.get("tf32")
        path = cached.file(
            self._request, "inductor", gpu is not None, "script.pt", write, processor, gpu, tf32
        )
        self._require_room(path.with_suffix(".pt2").stat().st_size)
        # Only a loader that is told of a single thread can be captured.
        package = torch._C._aoti.AOTIModelPackageLoader(
            str(path.with_suffix(".pt2")), "model", True, 1, -1 if ordinal is None else ordinal
        )
        return Script.load(path), lambda *inputs: package.boxed_run(list(inputs))

    def _require_room(self, nbytes: int) -> None:
        if self._ordinal is not None:
            spare = self.torch.cuda.memory_reserved(self._device) - self.torch.cuda.memory_allocated(
                self._device
            )
            require_room(self._request.name, nbytes, self._ordinal, spare)

    def failure(self, error: Exception) -> RunError:
        message = f"{self.engine} failed on {self._request.name}: {error}"
        if isinstance(error, self.torch.OutOfMemoryError):
            return OutOfMemoryError(f"{message.partition('. GPU ')[0]}; take a smaller batch or model")
        return RunError(message)

    def open(self, binding: Binding) -> _Runner:
        return _Runner(self, binding)

    def close(self) -> None:
        self._run = None
        self.script.constants.clear()
        if self._ordinal is not None:
            self.torch.cuda.empty_cache()

    def run(self, inputs: Sequence[Any]) -> dict[str, Any]:
        assert self._run
        with self._precision():
            return dict(zip(self._outputs, self._run(*inputs), strict=True))

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        backends, tf32 = self.torch.backends, self._request.options.get("tf32")
        settings = () if tf32 is None else (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        is_shared = self._ordinal is not None or not self.script.source
        with _queueing if is_shared else contextlib.nullcontext(), contextlib.ExitStack() as stack:
            for it in settings if self._ordinal is not None else ():
                stack.callback(setattr, it, "fp32_precision", it.fp32_precision)
                it.fp32_precision = "tf32" if tf32 else "ieee"
            yield


class _Runner:
    def __init__(self, model: TorchModel, binding: Binding) -> None:
        self.capturable = False
        self._model = model
        self._binding = binding
        memory = binding.memory
        self._may_record = memory.device is not None and model.script.repeatable and not binding.counts
        self._key = memory.stream, self._may_record
        self._owns_arrays = self._key not in model.arrays
        self._arrays = model.arrays.get(self._key) or TorchArrays(
            f"running {binding.model}", memory.device, memory.stream, private=self._may_record
        )
        if model.is_shared:
            model.arrays[self._key] = self._arrays
        self.take(binding.inputs)
        self._outputs = {name: self._arrays.wrap(tensor, True) for name, tensor in binding.outputs.items()}

    def take(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = [self._arrays.wrap(inputs[it.name], False) for it in self._model.info.inputs]

    def warm_up(self) -> None:
        if self._may_record:
            self.capturable = can_replay(self.enqueue, self._binding.memory.stream, self._binding.tensors)

    def enqueue(self) -> None:
        try:
            with self._arrays.active():
                results = self._model.run([it.detach() for it in self._inputs])
                for name, output in self._outputs.items():
                    if name not in results:  # a flag for a model that cannot fail
                        output.zero_()
                        continue
                    shape = tuple(results[name].shape)
                    self._binding.check_output(name, shape)
                    output.view(-1)[: results[name].numel()].view(shape).copy_(results[name])
                    self._binding.set_count(name, shape)
        except RunError:
            raise
        except Exception as error:
            raise self._model.failure(error) from error

    def close(self) -> None:
        self._inputs.clear()
        self._outputs.clear()
        if self._owns_arrays:  # the first to open is the last to close
            self._model.arrays.pop(self._key, None)
            self._arrays.close()
