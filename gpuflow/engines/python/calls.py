"""The user's function as a ``Runner``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

from gpuflow.engines.arrays import Arrays, CupyArrays, NumpyArrays, TorchArrays
from gpuflow.engines.protocol import Runner
from gpuflow.engines.python.functions import summary
from gpuflow.errors import RunError
from gpuflow.tensor import Tensor


def bind_call(
    function: Callable[..., Any],
    arrays: Literal["numpy", "cupy", "torch"],
    arguments: Sequence[Tensor | object],
    writable: Sequence[bool],
    device: int | None,
    stream: int,
    capture: bool,
    node: str,
) -> Runner:
    """Each ``Tensor`` arrives as a zero-copy array, and anything else as it is.

    ``writable`` has an entry for every argument. With ``numpy`` the tensors must be ready, in host memory.
    """
    capture = capture and device is not None and arrays != "numpy"
    purpose = f"call '{node}'"
    library: Arrays
    if arrays == "torch":
        library = TorchArrays(purpose, device, int(stream), private=capture)
    elif arrays == "cupy" and device is not None:
        library = CupyArrays(purpose, device, int(stream), private=capture)
    else:
        library = NumpyArrays()
    return _CallRunner(function, library, arguments, writable, capture, purpose)


class _CallRunner:
    def __init__(
        self,
        function: Callable[..., Any],
        library: Arrays,
        arguments: Sequence[Tensor | object],
        writable: Sequence[bool],
        capture: bool,
        name: str,
    ) -> None:
        self.capturable = capture
        self._function = function
        self._library = library
        self._name = name
        self._arguments = list(arguments)
        self._arrays = {
            index: library.wrap(argument, may_write)
            for index, (argument, may_write) in enumerate(zip(arguments, writable, strict=True))
            if isinstance(argument, Tensor)
        }

    def warm_up(self) -> None:
        # Any other function may count on being called once for each item.
        if self.capturable:
            self.enqueue()

    def enqueue(self) -> None:
        arguments = self._arguments.copy()
        try:
            with self._library.active():
                for index, array in self._arrays.items():
                    arguments[index] = self._library.view(array)
                result = self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._name} raised {summary(error)}{self._hint(error)}") from error
        if result is not None:
            self._check_result(result, arguments)

    def close(self) -> None:
        self._arrays.clear()
        self._library.close()

    def _hint(self, error: BaseException) -> str:
        if "read-only" in str(error):
            return "; list the buffers that it changes in 'writes'"
        if self.capturable and "captur" in str(error).lower():
            return "; remove 'capture: true' from a function that waits for the GPU or cannot be recorded"
        return ""

    def _check_result(self, result: Any, arguments: Sequence[Any]) -> None:
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            raise RunError(f"{self._name} did not run: write a plain function, with no 'async' or 'yield'")
        values = result.values() if isinstance(result, dict) else result
        for value in values if isinstance(result, tuple | list | dict) else (result,):
            is_array = hasattr(value, "shape") and hasattr(value, "dtype")
            if is_array and not any(value is argument for argument in arguments):
                raise RunError(
                    f"{self._name} returned an array, which would be lost: write the result in place "
                    "(out[...] = result) and return nothing"
                )
