import pytest

from gpuflow.kernels import shims, toolkit
from tests.kernels.helpers import build

USES = """
static_assert(sizeof(std::uint64_t) == 8 && UINT32_MAX == UINT_MAX && INT_MIN == INT32_MIN);
static_assert(FLT_MAX == std::numeric_limits<float>::max() && DBL_MIN == std::numeric_limits<double>::min());
static_assert(FLT_EPSILON == std::numeric_limits<float>::epsilon() && std::is_same_v<size_t, std::size_t>);
struct Pair { char a; int b; };
static_assert(offsetof(Pair, b) == 4);
__global__ void k(float* x, __half* h, __nv_bfloat16* b, __nv_fp8_e4m3* f, uint64_t n, uint, ushort) {
  assert(x != NULL);
  printf("%" PRIu64, n);
  std::array<float, 2> pair{INFINITY, NAN};
  *x = std::max(std::sqrt(*x), std::fabs(pair[n])) * M_PI + float(*h) + float(*b) + float(*f);
  x[1] = std::isnan(*x);
  cuda::atomic_ref<float, cuda::thread_scope_device>(*x).fetch_add(1);
  cooperative_groups::this_grid().sync();
  cooperative_groups::this_cluster().sync();
}
"""
CUDA_HEADERS = [
    "cuda_runtime.h",
    "cuda_fp16.h",
    "cuda_bf16.h",
    "cuda_fp8.h",
    "cooperative_groups.h",
    "cuda/atomic",
]


@pytest.mark.parametrize("order", [1, -1])
def test_all_headers_work_together_under_nvrtc(order):
    names = [*shims.headers(), *CUDA_HEADERS][::order]
    module = build("".join(f"#include <{name}>\n" for name in names) + USES)
    assert module.cubin.startswith(b"\x7fELF")
    assert (module.headers, module.variables) == ((), {})


def test_graph_conditions_are_left_for_the_driver_to_link(compiler):
    code = """#include <cuda_runtime.h>
    __global__ void k(cudaGraphConditionalHandle handle) { cudaGraphSetConditional(handle, 0); }"""
    module = build(code, compiler=compiler)
    assert ".extern .func cudaGraphSetConditional" in module.ptx
    assert module.kernels["k"].parameters[0].dtype == "uint64"


def test_a_users_header_wins_over_a_shim(tmp_path):
    (tmp_path / "math.h").write_text("typedef short real;")
    module = build(
        '#include "math.h"\n#include <stdint.h>\n__global__ void k(real) {}', path=tmp_path / "k.cu"
    )
    assert module.kernels["k"].parameters[0].dtype == "int16"


def test_wheel_layouts(tmp_path, monkeypatch):
    twelve = [tmp_path / part / "include" for part in ("cuda_runtime", "cuda_cccl", "cuda_nvcc")]
    thirteen = [tmp_path / "cu13/include/cccl", tmp_path / "cu13/include"]
    for folder in twelve + thirteen:
        folder.mkdir(parents=True, exist_ok=True)
    for folder in twelve[0], thirteen[1]:
        (folder / "cuda_fp16.h").touch()
    monkeypatch.setattr(toolkit, "wheel_roots", lambda: (tmp_path,))
    assert (toolkit.include_folders(12), toolkit.include_folders(13)) == (twelve, thirteen)
