import numpy as np
import pytest

from gpuflow.engines.python.calls import bind_call
from gpuflow.engines.python.functions import load_function
from gpuflow.errors import RunError
from gpuflow.tensor import DTYPES
from tests.engines.bench import Launcher

on_cpu = pytest.mark.parametrize("backend", ["cpu"])
on_gpu = pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(params=["cupy", "torch"])
def arrays(request, backend):
    if (request.param, backend) != ("cupy", "cpu"):
        pytest.importorskip(request.param)
    return request.param


def bind(bench, function, arrays, arguments, capture=False):
    """The last argument is the one written."""
    stream = bench.stream()
    writable = [False] * (len(arguments) - 1) + [True]
    runner = bind_call(function, arrays, arguments, writable, bench.device, stream, capture, "step")
    return Launcher(bench, runner, stream)


@pytest.mark.parametrize("capture", [False, True])
def test_strided_regions_arrive_in_place(bench, arrays, capture):
    calls = []

    def scale(x, gain, y):
        calls.append(gain)
        y[...] = x * gain
        return y

    x, y = bench.tensor((3, 4)), bench.tensor((3, 4))
    columns = {"shape": (3, 2), "strides": (16, 8)}
    arguments = [x._replace(**columns), 2.5, y._replace(address=y.address + 4, **columns)]
    launch = bind(bench, scale, arrays, arguments, capture)
    for item in (1, 2, 3):
        bench.write(x, np.array([2, 0, 4, 0]) * item)
        launch()
        assert bench.read(y).tolist() == [[0, 5 * item, 0, 10 * item]] * 3
    recorded = capture and bench.device is not None
    assert launch.runner.capturable == recorded
    assert len(calls) == (2 if recorded else 3)


def test_scalars_empty_regions_and_narrow_types(bench, arrays):
    def total(empty, narrow, y):
        y[...] = narrow[0] + len(empty)

    narrow, y = bench.tensor(2, DTYPES["bfloat16"]), bench.tensor(())
    launch = bind(bench, total, arrays, [y._replace(address=0, shape=(0,), strides=(4,)), narrow, y])
    bench.write(narrow, 3)
    launch()
    assert bench.read(y) == 3


@pytest.mark.parametrize("capture", [False, True])
def test_overlapping_ffts_share_no_memory(bench, arrays, capture):
    library = np if (arrays, bench.device) == ("cupy", None) else pytest.importorskip(arrays)
    size = 1009 if bench.device is None else 100_003  # a prime, for which cuFFT needs working memory

    def spectrum(x, y):
        y[...] = abs(library.fft.fft(x * 2)) + 1

    slots = [(bench.tensor(size, "complex64"), bench.tensor(size)) for _ in range(3)]
    launchers = [bind(bench, spectrum, arrays, slot, capture) for slot in slots]
    data = np.random.default_rng(0).normal(size=(3, size))
    for (x, _), values in zip(slots, data, strict=True):
        bench.write(x, values)
    for launch in launchers * 30:
        launch()
    for (_, y), values in zip(slots, data, strict=True):
        np.testing.assert_allclose(bench.read(y), abs(np.fft.fft(values * 2)) + 1, atol=0.02)


@on_gpu
def test_a_recorded_calls_temporaries_are_given_to_nobody_else(bench, arrays):
    addresses = []

    def double(x, y):
        temporary = x + x
        addresses.append(temporary.data.ptr if arrays == "cupy" else temporary.data_ptr())
        y[...] = temporary

    tensors, stream = [bench.tensor(1024), bench.tensor(1024)], bench.stream()
    for capture in (True, False):
        launch = Launcher(
            bench, bind_call(double, arrays, tensors, [False, True], 0, stream, capture, "n"), stream
        )
        launch()
    assert addresses[-1] not in addresses[:-1]


@on_gpu
def test_a_function_that_cannot_be_recorded_says_so(bench, arrays):
    with pytest.raises(RunError, match="remove 'capture: true'"):
        bind(bench, lambda y: float(y[0]), arrays, [bench.tensor(2)], capture=True)


@on_gpu
def test_a_triton_kernel(bench, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "ops.py").write_text("""import triton
import triton.language as tl

@triton.jit
def kernel(x, y):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at) + 1)

def increment(x, y):
    kernel[(1,)](x, y)
""")
    x, y = bench.tensor(64), bench.tensor(64)
    launch = bind(bench, load_function("ops.py:increment", tmp_path), "torch", [x, y], capture=True)
    bench.write(x, 4)
    launch()
    assert (bench.read(y) == 5).all()


@on_cpu
def test_an_exception_names_the_node_and_keeps_its_cause(bench):
    with pytest.raises(RunError, match=r"call 'step' raised ZeroDivisionError.*test_calls\.py:\d+") as caught:
        bind(bench, lambda y: 1 / 0, "numpy", [bench.tensor(2)])()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def generator(x, y):
    yield


@on_cpu
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x.fill(1), "list the buffers that it changes in 'writes'"),
        (lambda x, y: x + 1, "write the result in place"),
        (lambda x, y: (y, x + 1), "write the result in place"),
        (lambda x, y: x.sum(), "write the result in place"),
        (lambda x: None, "takes 1 positional argument but 2 were given"),
        (generator, "did not run"),
    ],
)
def test_common_mistakes(bench, function, message):
    with pytest.raises(RunError, match=message):
        bind(bench, function, "numpy", [bench.tensor(2), bench.tensor(2)])()
