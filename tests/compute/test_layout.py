import numpy as np

from tests.compute.harness import check, check_numpy, integers, normal
from tests.support import buffer


def test_basic_indexing_and_shapes(backend):
    arrays = {"x": normal(6, 7, 8), "v": integers(11), "e": normal(0, 3)}
    texts = [
        "x[2]", "x[-1, 3, -2]", "x[1:5, ::2, ::-1]", "x[..., 5:1:-3]", "x[None, :, None, 0]", "x[3:3]",
        "x[::-1][1:, 2][..., ::3]", "x.T", "x.transpose(1, 0, 2)", "transpose(x, (2, 0, 1))[1:]",
        "x.reshape(-1)", "x.reshape(4, -1, 3)", "x.T.reshape(21, 16)", "x[:, ::-2, 1:].reshape(7, -1).T",
        "reshape(x, (x.shape[0], x.size // len(x)))", "x.reshape(x.shape[:2] + (2, 4))[..., 1, :]",
        "v[:, None] * v", "e + 1", "e.reshape(3, 0)", "e.T[1]", "zeros(x.shape[1:], dtype=x.dtype)",
        "ones((2, 3), int8)", "arange(5)", "arange(9, -4, -3, dtype=int16)", "arange(3, 1)", "v[x.ndim]",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_joining_padding_and_rolling(backend):
    arrays = {"x": normal(4, 5), "y": normal(4, 5, seed=1), "v": integers(3), "e": normal(0, 5)}
    texts = [
        "stack([x, y])", "stack((x, y, x * y), axis=-1)", "stack([v[0], v[2], v.sum()])",
        "concatenate([x, e, y[:1]])", "concatenate([x, y[:, 1:], x], axis=1)", "concatenate([x, y], None)",
        "concatenate([v, [7, 8]])", "pad(x, 1)", "pad(x, ((0, 2), (3, 0)), constant_values=-1.5)",
        "pad(e, 2)", "pad(v, (1, 2), constant_values=(8, 9))", "roll(x, 7)", "roll(x, -1, axis=1)",
        "roll(x, (1, 2), (0, 1))", "roll(e, 1, 0)", "pad(v[:1], 2, 'reflect')",
    ]  # fmt: skip
    for mode in ("edge", "wrap", "reflect", "symmetric"):
        texts += [f"pad(x, 2, '{mode}')", f"pad(v, (7, 9), mode='{mode}')"]
    check_numpy(backend, arrays, texts)
    cases = {
        "zeros(3)": np.zeros(3, np.float32),
        "arange(0, 1, 0.1)": np.arange(0, 1, 0.1),
    }
    check(backend, {}, cases)


def test_indexes_from_data(backend):
    arrays = {"x": normal(6, 7, 8), "i": integers(5, low=-6, high=6), "s": np.array(4, np.uint8)}
    arrays |= {
        "j": integers(3, 1, low=0, high=7, dtype=np.uint64),
        "k": integers(6, 1, 4, low=-8, high=8, dtype=np.int8),
    }
    texts = [
        "x[i]", "x[s]", "x[:, j]", "x[i, j]", "x[i, :, j]", "x[2, :, i]", "x[:, 2, i]", "x[..., s, 1:]",
        "x[i, None, j]", "x[:, i, ..., j]", "x[[4, 0, -1]]", "x[i[i[1] % 5]]", "x[i[:0]]",
        "(x * 2)[s - 1, i]", "take_along_axis(x, k, axis=2)", "take_along_axis(x, k.T[:2, :, :1] % 6, 0)",
        "take_along_axis(x, i, None)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_sizes_at_which_threads_take_runs_and_tiles(backend):
    arrays = {
        "x": normal(70, 131),
        "odd": normal(2**20 + 3),
        "b": integers(3, 41, 72, 3, low=0, dtype=np.uint8),
    }
    arrays |= {"d": normal(2, 33, 64, dtype=np.complex128), "h": normal(130, 64, dtype=np.float16)}
    texts = [
        "x * 2", "x.T", "x[:, :70].T + x[:, 1:71]", "x[1:-1, 2:] - x[2:, :-2]", "x + x[0]", "odd * odd",
        "odd[1:] - odd[:-1]", "odd[::-1]", "b + 1", "b.transpose(0, 3, 1, 2).astype(float16)",
        "b.transpose(0, 2, 1, 3)", "b[..., ::-1]",
        "d.transpose(0, 2, 1) - d[::-1].transpose(0, 2, 1) + d[:, ::-1].transpose(0, 2, 1)", "-h", "h.T",
        "h > 0", "h[:, 8:56]", "odd[3:].reshape(-1, 8).T",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_padded_buffers_and_views_that_start_anywhere(backend):
    x = normal(75, 61)
    nodes = [
        buffer("wide", x.shape, "float32", pad_to=[8, 64]),
        {"compute": "widen", "do": "wide = x"},
        {"allocate": "flat", "view": "x", "shape": [x.size]},
        {"allocate": "late", "view": "flat[1:]"},
        {"allocate": "bits", "view": "x", "dtype": "uint32"},
    ]
    cases = {
        "wide * 2": x * 2,
        "wide.T": x.T,
        "late + 1": x.ravel()[1:] + 1,
        "bits >> 31": x.view(np.uint32) >> 31,
    }
    check(backend, {"x": x}, cases | {"wide.reshape(-1)": x.ravel(), "wide.max(0)": x.max(0)}, nodes=nodes)
