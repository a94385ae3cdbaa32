import pytest

from gpuflow.errors import Location, SpecError
from gpuflow.kernels.compile import UnknownKernel
from tests.kernels.helpers import build

KERNELS = """
__global__ void scale(float*) {}
namespace image { static __global__ void blur() {} }
template <class T, int N> __global__ void __launch_bounds__(N) reduce(T*) {}
__global__ void both(int*) {}
__global__ void both(float*) {}
__device__ void helper() {}
__device__ int variable;
"""


def error_of(*arguments, **fields):
    with pytest.raises(SpecError) as caught:
        build(*arguments, **fields)
    return caught.value


def test_error_is_located_in_the_file(tmp_path, compiler):
    code = "#define ONE (0 + 1)\n__global__ void k(int* x) {\n\t*x   =  ONE + missing;\n}"
    error = error_of(code, path=tmp_path / "k.cu", compiler=compiler, defines=(("N", "1"),))
    assert error.location == Location(str(tmp_path / "k.cu"), 3, 16)
    assert error.message == 'identifier "missing" is undefined\n    *x   =  ONE + missing;'


def test_error_is_located_in_a_header(tmp_path, compiler):
    (tmp_path / "bad.h").write_text("\n  flaot x;")
    error = error_of('#include "bad.h"\n__global__ void k() {}', path=tmp_path / "k.cu", compiler=compiler)
    assert error.location == Location(str(tmp_path / "bad.h"), 2, 3)


def test_error_in_inline_code_is_located_in_the_pipeline():
    error = error_of("__global__ void k() {\n  oops();\n}", origin=Location("p.yaml", 10, 7), compiler="auto")
    assert error.location == Location("p.yaml", 11, 9)
    assert "nvcc" not in error.message


def test_error_beside_host_code_is_the_real_one(with_nvcc):
    error = error_of("int main() {}\n__global__ void k() { oops(); }", compiler="auto")
    assert (error.location.line, error.message.splitlines()[0]) == (2, 'identifier "oops" is undefined')


def test_missing_header():
    error = error_of('\n#include "absent.h"\n__global__ void k() {}', compiler="auto")
    assert error.location.line == 2 and "absent.h" in error.message and "under 'include'" in error.message


@pytest.mark.parametrize(
    "code",
    [
        "__global__ void k() {",
        "__global__ void k() { if (1) {",
        "namespace n { __global__ void k() {}",
        "__global__ void k() {} struct S {}",
        "__global__ void k() {} /* open",
        "#if 1\n__global__ void k() {}",
    ],
)
def test_unfinished_source_does_not_show_generated_code(code):
    error = error_of(code)
    assert not isinstance(error, UnknownKernel)
    assert error.location.line == 1
    assert "gpuflow" not in str(error) and "__nv" not in str(error)


def test_error_inside_a_template():
    error = error_of("template <class T> __global__ void k(T x) {\n x.field = 1; }", "k<int>")
    assert error.location.line == 2


@pytest.mark.parametrize("name", ["norm", "round"])
def test_a_kernel_named_like_one_of_cudas_functions(name):
    error = error_of(f"__global__ void {name}(int* y) {{ *y = 1; }}", name)
    assert f"'{name}' in the code names both a kernel and something else" in error.message


def test_assembler_error():
    code = "__global__ void k(int* x) { __shared__ int s[20000]; s[*x] = 1; __syncthreads(); *x = s[1]; }"
    assert "function 'k' uses too much shared data" in error_of(code, compiler="auto").message


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("blur", "did you mean 'image::blur'?"),
        ("reduce", "give its arguments, as in 'reduce<class T, int N>'"),
        ("reduce<float>", "does not fit the template reduce<class T, int N>"),
        ("reduce<flaot, 1>", '"flaot" is undefined'),
        ("both", "2 overloads"),
        ("scale<int>", "not a template"),
        ("helper", "no kernel 'helper'"),
        ("variable", "no kernel 'variable'"),
    ],
)
def test_wrong_function(function, message):
    error = error_of(KERNELS, "scale", function, "image::blur")
    assert isinstance(error, UnknownKernel)
    assert (error.function, error.location) == (function, None)
    assert message in error.message


def test_wrong_function_lists_the_kernels(compiler):
    message = error_of(KERNELS, "scal", compiler=compiler).message
    assert all(name in message for name in ("image::blur", "reduce<class T, int N>", "did you mean 'scale'?"))


@pytest.mark.parametrize(
    "function", ["", "k; int x", "k()", "k\n", "k<1>, j<2>", "k<(1>", "k<1/*>", "1k", "ké"]
)
def test_function_must_be_a_name(function):
    assert "is not a kernel name" in error_of(KERNELS, function).message


@pytest.mark.parametrize(
    "define", [("A B", "1"), ("A", "1\n#error"), ("A", "1; int x"), ("A", "/*"), ("A", "1\\"), ("A", '"open')]
)
def test_defines_cannot_hold_statements(define):
    assert "macro" in error_of(KERNELS, defines=(define,)).message


@pytest.mark.parametrize(
    "option",
    ["-ccbin=cc", "--run", "-o out", "-Xcompiler=-fplugin=p.so", "--options-file=f", "@f", "other.cu",
     "--keep", "-Xptxas=-o=out", "-Xptxas -O2,--options-file=f", "--fmad=maybe",
     "--use_fast_math=1", "-I.", "-G", "--std"],
)  # fmt: skip
def test_options_outside_the_allowed_list(option):
    error = error_of(KERNELS, options=(option,), compiler="nvcc")
    assert "option" in error.message and error.location is None


def test_missing_include_folder(tmp_path):
    assert "include folder" in error_of(KERNELS, include=(tmp_path / "absent",)).message
