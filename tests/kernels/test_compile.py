import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuflow import cache
from gpuflow.errors import Location, SpecError
from gpuflow.kernels import toolkit
from gpuflow.kernels.compile import read_source, versions
from tests.kernels.helpers import build

TYPED = "__global__ void k(real) {}"


def dtype_of(module):
    return module.kernels["k"].parameters[0].dtype


def test_a_cache_hit_equals_the_first_result():
    code = """struct S { const float* p; int n[2]; }; __device__ float2 total;
    __global__ void __cluster_dims__(2) k(S s) { total.x += *s.p; }"""
    first, second = build(code), build(code)
    for field in ("key", "compiler", "cubin", "ptx", "kernels", "variables", "headers"):
        assert getattr(first, field) == getattr(second, field)
    assert ".loc" in first.ptx and b".debug_line" in first.cubin


def test_a_cache_hit_does_not_load_nvrtc():
    script = """
import sys
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source
compile_module(Source("__global__ void k() {}"), ["k"], "sm_90")
print("cuda.bindings.nvrtc" in sys.modules)"""
    loaded = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert loaded == ["True", "False"]


def test_a_damaged_entry_is_compiled_again():
    first = build("__global__ void k() {}")
    (cache.directory() / "kernels" / first.key).write_bytes(b"junk")
    assert build("__global__ void k() {}").cubin == first.cubin


def test_every_input_changes_the_key():
    code = "__global__ void k() {} __global__ void j() {}"
    modules = [
        build(code),
        build(code + " "),
        build(code, "j"),
        build(code, arch="sm_80"),
        build(code, defines=(("N", "1"),)),
        build(code, options=("--use_fast_math",)),
        build(code, options=("-DN=2",)),
    ]
    assert len({module.key for module in modules}) == len(modules)


@pytest.mark.parametrize("include", ['#include "outer.h"', '#define OUTER "outer.h"\n#include OUTER'])
def test_editing_a_nested_header_recompiles(tmp_path, include):
    (tmp_path / "library").mkdir()
    (tmp_path / "outer.h").write_text("#include <inner.h>")
    inner = tmp_path / "library/inner.h"
    for name, dtype in ("float", "float32"), ("short", "int16"):
        inner.write_text(f"typedef {name} real;")
        module = build(f"{include}\n{TYPED}", path=tmp_path / "k.cu", include=(inner.parent,))
        assert (dtype_of(module), module.headers) == (dtype, (inner, tmp_path / "outer.h"))


def test_a_header_named_by_macros_is_never_stale(tmp_path, caplog):
    code = f"#define QUOTE(name) #name\n#include QUOTE(real.h)\n{TYPED}"
    for name, dtype in ("float", "float32"), ("short", "int16"):
        (tmp_path / "real.h").write_text(f"typedef {name} real;")
        assert dtype_of(build(code, path=tmp_path / "k.cu")) == dtype
    assert "compiled on every run" in caplog.text


def test_inline_code_finds_headers_beside_the_pipeline(tmp_path):
    (tmp_path / "p.yaml").touch()
    (tmp_path / "real.h").write_text("typedef short real;")
    module = build(f'#include "real.h"\n{TYPED}', origin=Location(str(tmp_path / "p.yaml"), 3, 5))
    assert (dtype_of(module), module.headers) == ("int16", (tmp_path / "real.h",))


def test_any_file_name_will_do(tmp_path):
    path = tmp_path / 'ä "k" (1).cu'
    assert "k" in build("__global__ void k() {}", path=path).kernels
    with pytest.raises(SpecError) as caught:
        build("oops k;", path=path)
    assert caught.value.location == Location(str(path), 1, 1)


def test_threads_compile_together():
    names = ["char", "short", "int", "double"] * 2
    with ThreadPoolExecutor(4) as pool:
        modules = pool.map(lambda name: build(TYPED, defines=(("real", name),)), names)
    assert [dtype_of(module).itemsize for module in modules] == [1, 2, 4, 8] * 2


def test_options_reach_the_compiler(compiler):
    code = "__global__ void k(real* x) { *x = sinf(*x); }"
    flags = (
        "-use_fast_math",
        "-O3 -D real=float",
        "-Xptxas",
        "-O2,-dlcm=cg",
        "-std=c++20",
        "-maxrregcount=32",
    )
    assert "sin.approx" in build(code, options=flags, compiler=compiler).ptx


def test_host_code_goes_to_nvcc_and_never_runs(tmp_path, with_nvcc):
    folder = tmp_path / "odd $HOME, 'näme'"
    (folder / "more").mkdir(parents=True)
    (folder / "near.h").write_text("#include <far.h>")
    (folder / "more/far.h").write_text("typedef double real; __device__ real twice(real x) { return 2 * x; }")
    code = f"""#include <stdio.h>
    #include <cuda_profiler_api.h>
    #include "near.h"
    static FILE* proof = fopen("{tmp_path}/ran", "w");
    __global__ void k(real x, real* y) {{ *y = twice(x); }}
    int main() {{ k<<<1, 1>>>(1, 0); }}"""
    module = build(code, compiler="auto", path=folder / "k.cu", include=(folder / "more",))
    assert (module.compiler, dtype_of(module)) == ("nvcc", "float64")
    assert "gpuflow_include" not in module.ptx
    assert not (tmp_path / "ran").exists()


def test_device_code_stays_with_nvrtc():
    assert build("__global__ void k() {}", compiler="auto").compiler == "nvrtc"


def test_host_code_without_nvcc_names_the_remedy(monkeypatch):
    code = "__global__ void k() {}\nint main() {}"
    with pytest.raises(SpecError, match="compiler: auto"):
        build(code)
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    with pytest.raises(SpecError, match=r"(?s)<code>:2:5: .*pip install 'gpuflow\[nvcc\]'"):
        build(code, compiler="auto")


def test_versions(with_nvcc):
    assert {name: int(text.split(".")[0]) >= 12 for name, text in versions().items()} == {
        "NVRTC": True,
        "nvcc": True,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_source(tmp_path, encoding):
    (tmp_path / "k.cu").write_bytes("// µs\r\nint a;\r\n".encode(encoding))
    assert read_source(tmp_path / "k.cu") == "// µs\nint a;\n"


def test_a_source_in_a_legacy_code_page_keeps_its_code(tmp_path):
    (tmp_path / "k.cu").write_bytes('// Größe\nauto a = "°C";\n'.encode("latin-1"))
    assert read_source(tmp_path / "k.cu") == '// Gr\ufffd\ufffde\nauto a = "\ufffdC";\n'


@pytest.mark.parametrize(
    ("name", "message"), [("scal.cu", "did you mean 'scale.cu'"), ("scale.cu", "binary"), (".", "directory")]
)
def test_unreadable_sources(tmp_path, name, message):
    (tmp_path / "scale.cu").write_bytes(b"\x7fELF\0")
    with pytest.raises(SpecError, match=message):
        read_source(tmp_path / name)
