"""ONNX Runtime, bound to gpuflow's buffers.

A session's stream is fixed when it is made, and a recording replays on the session's own working memory.
So on a GPU each runner has a session; on the CPU they share one.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuflow.engines import libraries
from gpuflow.engines.binding import Binding, bound_shape, check_request, unpacked_shape
from gpuflow.engines.capture import can_replay, succeeds
from gpuflow.engines.options import shared_libraries
from gpuflow.engines.protocol import OutputShape, Request
from gpuflow.engines.resolve import model_files
from gpuflow.errors import RunError, SpecError, UsageError, log, notice
from gpuflow.tensor import Shape, Tensor

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_LEVELS = {
    "none": "ORT_DISABLE_ALL", "basic": "ORT_ENABLE_BASIC", "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}  # fmt: skip
#: Failures reach the user as exceptions, so the log need not repeat them.
_FATAL_ONLY = 4
#: For the process's log, which warns of nothing at each session, but alone says why a provider did not load.
_ERRORS_ONLY = 3


def _gpu_package() -> str:
    return libraries.package("onnxruntime", on_gpu=True)


def load(request: Request, device: int | None) -> OnnxRuntimeModel:
    return OnnxRuntimeModel(request, device)


class OnnxRuntimeModel:
    def __init__(self, request: Request, device: int | None) -> None:
        purpose = f"running {request.model.name}"
        self.ort = libraries.require("onnxruntime", purpose, on_gpu=device is not None)
        files = model_files(request.model)
        from gpuflow.engines.onnx import reading, shapes
        from gpuflow.engines.onnxruntime import convolutions

        self.engine = f"onnxruntime {self.ort.__version__}"
        self.info = reading.describe(request.model)
        self.element_types = reading.element_types(request.model)
        self.repeatable = reading.is_repeatable(request.model)
        #: It copies these on the default stream, which neither a recording nor the node's stream sees.
        self.constant_outputs = reading.constant_outputs(request.model)
        check_request(request, self.info)
        self.exact = shapes.inference_is_exact(request.model)
        self._request = request
        #: By the inputs' shapes, which differ only from bucket to bucket.
        self._results: dict[object, Mapping[str, OutputShape]] = {}
        self._told_of_host_work = False
        self._channels_last = (
            device is not None
            and request.options.get("graph_optimization", "all") == "all"
            and convolutions.suits_channels_last(request.model, self.ort.__version__)
        )
        self._entries = convolutions.SLOWING_FUSIONS if self._channels_last else {}
        # Given bytes, a session could not follow the links to external weights, as in the hub's cache.
        respelt = self._channels_last and len(files) == 1
        self._respelt = convolutions.with_biases_apart(request.model) if respelt else None
        self._shared = None
        if device is None:
            self._shared = self._session(_CPU, {}, {})
        else:
            self._load_cuda_libraries()

    def open(self, binding: Binding) -> _Runner:
        from gpuflow.engines.onnx import shapes

        given = {name: tensor.shape for name, tensor in binding.inputs.items()}
        if (key := tuple(given.items())) not in self._results:
            self._results[key] = shapes.output_shapes(self._request.model, self.info, given)
        results = self._results[key]
        if binding.memory.device is None:
            return _Runner(self, self._shared, binding, results)
        any_length = self._request.varying and not self._request.buckets
        # With every size known, it folds arithmetic on shapes away, which a recording needs. But it folds the
        # sizes that it infers, so the model stays as it is on the CPU, and where those can be wrong.
        axes = shapes.axis_sizes(self.info, given) if self.exact and not any_length else {}
        settings = {
            # By default it times every way to convolve, for each new shape.
            **({"cudnn_conv_algo_search": "HEURISTIC"} if any_length else {}),
            "prefer_nhwc": self._channels_last,
            "use_tf32": self._request.options.get("tf32", True),
            **self._request.options.get("provider", {}),
            "device_id": binding.memory.device,
            "user_compute_stream": binding.memory.stream,
        }
        session = self._session(_CUDA, settings, axes)
        if any_length:  # such a runner is not warmed up
            self.tell_of_host_work(session)
        return _Runner(self, session, binding, results)

    def close(self) -> None:
        self._shared = self._respelt = None

    def tell_of_host_work(self, session: Any) -> None:
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
        operators = sorted({node.op_type for part in parts for node in part.get_nodes()})
        if operators and not self._told_of_host_work:
            self._told_of_host_work = True
            notice(f"onnxruntime runs part of {self._request.model.name} on the CPU: {', '.join(operators)}")

    def _load_cuda_libraries(self) -> None:
        if _CUDA not in self.ort.get_available_providers():
            raise UsageError(
                f"{self.engine} is a build for the CPU alone: pip uninstall onnxruntime, then "
                f"pip install {_gpu_package()}; or use --backend cpu"
            )
        if not hasattr(self.ort.InferenceSession, "get_provider_graph_assignment_info"):
            raise UsageError(f"{self.engine} is older than 1.24: pip install --upgrade {_gpu_package()}")
        libraries.give_cublas_a_workspace()
        self.ort.set_default_logger_severity(_ERRORS_ONLY)
        # It prints its complaints, and stdout is for results.
        with contextlib.redirect_stdout(io.StringIO()) as complaints:
            self.ort.preload_dlls()
        log.debug("onnxruntime.preload_dlls: %s", complaints.getvalue())

    def _session(self, provider: str, settings: Mapping[str, Any], axes: Mapping[str, int]) -> Any:
        path = self._request.model
        custom_ops = shared_libraries(self._request, "custom_ops")
        try:
            options = self._session_options(axes)
            for library in custom_ops:
                options.register_custom_ops_library(str(library))
            providers = [(provider, {name: _setting(value) for name, value in settings.items()})]
            session = self.ort.InferenceSession(
                self._respelt or path, options, providers, enable_fallback=False
            )
        except Exception as error:  # its exceptions share no base
            raise SpecError(f"{self.engine} cannot load {path.name}: {error}") from error
        if session.get_providers()[0] != provider:
            raise UsageError(
                f"{self.engine} could not start its CUDA provider, and would run {path.name} on the CPU. "
                f"It needs the CUDA and cuDNN that it was built for: pip install {_gpu_package()}"
            )
        return session

    def _session_options(self, axes: Mapping[str, int]) -> Any:
        given = self._request.options
        options = self.ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = given.get("threads", 0)
        level = _LEVELS[given.get("graph_optimization", "all")]
        options.graph_optimization_level = getattr(self.ort.GraphOptimizationLevel, level)
        for name, size in axes.items():
            options.add_free_dimension_override_by_name(name, size)
        entries = {
            "session.force_spinning_stop": True,  # other nodes need the cores between runs
            **self._entries,
            **given.get("session", {}),
            "session.record_ep_graph_assignment_info": True,
        }
        for name, value in entries.items():
            options.add_session_config_entry(name, _setting(value))
        return options


def _setting(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _contradicts(expected: Sequence[object], shape: Shape) -> bool:
    """A session refuses a buffer that differs from what it infers, even where its own inference is wrong."""
    return any(isinstance(axis, int) and axis != size for axis, size in zip(expected, shape, strict=False))


class _Runner:
    def __init__(
        self, model: OnnxRuntimeModel, session: Any, binding: Binding, results: Mapping[str, OutputShape]
    ) -> None:
        self.capturable = False
        self._model = model
        self._session = session
        self._binding = binding
        self._on_gpu = binding.memory.device is not None
        self._io = session.io_binding()
        self._wait_after_each_run(True)
        self._device = ("cuda", binding.memory.device) if self._on_gpu else ("cpu", 0)
        self._infos = {tensor.name: tensor for tensor in (*model.info.outputs, *model.info.inputs)}
        expected = {output.name: output.shape for output in session.get_outputs()}
        # These go to the session's memory first, where a result of any shape fits and can be measured.
        self._indirect = {
            name
            for name, tensor in binding.outputs.items()
            if name in (*binding.counts, *binding.inputs, *model.constant_outputs)
            or not model.exact
            or results[name].likely != tensor.shape
            or _contradicts(expected[name], unpacked_shape(self._infos[name], tensor.shape))
        }
        # Binding an input that the session wants on the host copies it there and then.
        wanted = session.get_input_memory_infos() if self._on_gpu else ()
        # It does not say where it wants one that has a default.
        unknown = self._on_gpu and any(self._infos[name].optional for name in binding.inputs)
        self._reads_on_host = unknown or any(memory.name != "Cuda" for memory in wanted)
        self._bind()

    def warm_up(self) -> None:
        if not self._on_gpu:
            return
        constants = self._model.constant_outputs.intersection(self._binding.outputs)
        if self._model.repeatable and not (self._binding.counts or self._reads_on_host or constants):
            self.capturable = self._prepare_recording()
        if not self.capturable:
            self._model.tell_of_host_work(self._session)

    def take(self, inputs: Mapping[str, Tensor]) -> None:
        self._binding = replace(self._binding, inputs=inputs)
        self._bind()

    def enqueue(self) -> None:
        if self._reads_on_host:
            self._binding.memory.wait()
        if self._reads_on_host or self._indirect:
            self._bind()
        try:
            self._session.run_with_iobinding(self._io, self._run_options)
        except Exception as error:
            raise RunError(f"{self._model.engine} failed on {self._binding.model}: {error}") from error
        if self._indirect:
            for name, result in zip(self._binding.outputs, self._io.get_outputs(), strict=True):
                if name in self._indirect:
                    shape = bound_shape(self._infos[name], tuple(result.shape()))
                    self._binding.deliver(name, 0 if 0 in shape else result.data_ptr(), shape)

    def close(self) -> None:
        self._io = self._session = None

    def _prepare_recording(self) -> bool:
        # A measured run proves the shapes that inference left open; from then on they are written in place.
        if not succeeds(self.enqueue):
            return False
        indirect, self._indirect = self._indirect, self._indirect & set(self._binding.inputs)
        self._bind()
        self._wait_after_each_run(False)
        # One run plans the working memory as a single block; the next, before the recording, allocates it.
        stream = self._binding.memory.stream
        if succeeds(self.enqueue) and can_replay(self.enqueue, stream, self._binding.tensors):
            return True
        self._wait_after_each_run(True)
        self._indirect = indirect
        return False

    def _wait_after_each_run(self, wait: bool) -> None:
        """Without the wait, a run could refill its host staging under the last run's copies."""
        self._run_options = self._model.ort.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", _setting(not wait))

    def _bind(self) -> None:
        self._io.clear_binding_outputs()
        for name, tensor in self._binding.inputs.items():
            self._io.bind_input(name, *self._device, *self._layout(name, tensor))
        for name, tensor in self._binding.outputs.items():
            self._io.bind_output(
                name, *self._device, *(() if name in self._indirect else self._layout(name, tensor))
            )

    def _layout(self, name: str, tensor: Tensor) -> tuple[int, list[int], int]:
        shape = unpacked_shape(self._infos[name], tensor.shape)
        return self._model.element_types[name], list(shape), tensor.address
