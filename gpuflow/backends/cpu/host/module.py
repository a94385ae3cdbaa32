"""A module loaded on the CPU, and its launches."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence

from gpuflow.backends.cpu.host import build, diagnostics, native, variables
from gpuflow.backends.cpu.host.native import Outcome
from gpuflow.backends.toolchain import find_toolchain, loadable
from gpuflow.errors import RunError, SpecError, UsageError, suggest
from gpuflow.garbage import Finalizer
from gpuflow.kernels.model import Module
from gpuflow.tensor import align

Sizes = tuple[int, int, int]

_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 256 << 10
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_ARGUMENT_ALIGNMENT = 128


class HostModule:
    """A private instance of a module: its ``__device__`` variables are its own. Safe on any thread."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._kernels = sorted(module.kernels)
        self._variables = variables.nameable(module)
        self._unused: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self._closed = False
        for kernel in module.kernels.values():
            if kernel.cluster and math.prod(kernel.cluster) > 1:
                raise diagnostics.refusal(f"thread block clusters (kernel '{kernel.function}')", module)
        toolchain = find_toolchain()
        try:
            self._runtime = native.runtime(toolchain)
            self._code = build.library_for(module, toolchain)
            with loadable(self._code) as path:
                self._library = self._runtime.gpuflow_open(os.fsencode(path))
        except OSError as error:
            raise UsageError(f"cannot compile kernels for the CPU: {error}; check TMPDIR") from None
        if not self._library:
            raise UsageError(f"cannot load the compiled kernels: {self._message()}")
        Finalizer(self, functools.partial(self._runtime.gpuflow_free, self._library))

    def prepare(
        self, function: str, grid: Sizes, block: Sizes, shared: int, arguments: Sequence[bytes]
    ) -> Callable[[], None]:
        """A launch that can be run any number of times. ``arguments`` are laid out as on the device."""
        self._check_open()
        if function not in self._kernels:
            raise SpecError(f"kernel '{function}' was not compiled{suggest(function, self._kernels)}")
        _check_shape(function, grid, block, shared)
        self._check_arguments(function, arguments)
        if not math.prod(grid):
            return self._check_open
        storage, addresses = _place(arguments)
        kernel = self._kernels.index(function)
        launch = native.Launch(self._library, ctypes.addressof(addresses), kernel, grid, block, shared, True)
        launch.keep_alive = storage, addresses
        reference = ctypes.byref(launch)
        run, this_thread, main_thread = self._runtime.gpuflow_run, threading.get_ident, threading.main_thread

        def call() -> None:
            # Python handles Ctrl-C on the main thread alone, so only a launch there has to make way for it.
            if outcome := run(reference, this_thread() == main_thread().ident):
                raise self._failure(function, outcome)

        return call

    def variable(self, name: str) -> int:
        """The address of one of ``Module.variables``, valid until ``close``."""
        self._check_open()
        variable = self._module.variables.get(name)
        if variable is None:
            raise SpecError(f"the source has no variable '{name}'{suggest(name, self._module.variables)}")
        if name in self._variables:
            return int(self._runtime.gpuflow_variable(self._library, self._variables.index(name)))
        if (offset := variables.offset_in(self._code, variable)) is not None:
            return int(self._runtime.gpuflow_variable(self._library, len(self._variables))) + offset
        return ctypes.addressof(self._unused.setdefault(name, ctypes.create_string_buffer(variable.size)))

    def close(self) -> None:
        """Unloads the module. Launches that are still running stop, and raise ``RunError``."""
        self._closed = True
        self._runtime.gpuflow_close(self._library)

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the module of these kernels has been closed")

    def _check_arguments(self, function: str, arguments: Sequence[bytes]) -> None:
        parameters = self._module.kernels[function].parameters
        expected, given = [one.size for one in parameters], [len(one) for one in arguments]
        if given != expected:
            raise UsageError(f"kernel '{function}' takes arguments of {expected} bytes, got {given}")
        for position, parameter in enumerate(parameters):
            size = self._runtime.gpuflow_parameter_size(
                self._library, self._kernels.index(function), position
            )
            if size != parameter.size:
                sizes = f"{size} bytes here and {parameter.size} on a GPU"
                raise diagnostics.refusal(f"'{function}', whose {parameter.name} has {sizes}", self._module)

    def _message(self) -> str:
        return str(self._runtime.gpuflow_message().decode(errors="replace"))

    def _failure(self, function: str, outcome: int) -> RunError:
        if outcome == Outcome.FAILED:
            report = diagnostics.with_real_lines(self._message(), self._module.source)
            return RunError(f"kernel '{function}' failed in {report}")
        reason = "Ctrl-C" if outcome == Outcome.INTERRUPTED else "its module being closed"
        return RunError(f"kernel '{function}' was stopped by {reason}")


def _check_shape(function: str, grid: Sizes, block: Sizes, shared: int) -> None:
    if min(block) < 1 or math.prod(block) > _MOST_THREADS:
        raise SpecError(f"kernel '{function}' has a block of {block}; expected 1 to {_MOST_THREADS} threads")
    if not all(0 <= size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise SpecError(f"kernel '{function}' has a grid of {grid}; expected at most {_LARGEST_GRID}")
    if not 0 <= shared <= _MOST_SHARED_BYTES:
        raise SpecError(
            f"kernel '{function}' has {shared} bytes of shared memory; expected 0 to {_MOST_SHARED_BYTES}"
        )


def _place(arguments: Sequence[bytes]) -> tuple[object, ctypes.Array[ctypes.c_void_p]]:
    """Memory that holds the arguments, each aligned for any type, and their addresses in it."""
    sizes = [align(len(argument), _ARGUMENT_ALIGNMENT) for argument in arguments]
    storage = ctypes.create_string_buffer(sum(sizes) + _ARGUMENT_ALIGNMENT)
    addresses = (ctypes.c_void_p * len(arguments))()
    address = align(ctypes.addressof(storage), _ARGUMENT_ALIGNMENT)
    for position, argument in enumerate(arguments):
        ctypes.memmove(address, bytes(argument), len(argument))
        addresses[position] = address
        address += sizes[position]
    return storage, addresses
