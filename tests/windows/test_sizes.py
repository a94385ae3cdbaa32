"""Results at each picture's own size."""

import numpy as np
import pytest
from PIL import Image

from gpuflow import RunError
from gpuflow.data.images.fit import place
from gpuflow.ports import Port
from tests.compute.harness import compute, normal
from tests.media.support import folder_of, lines, photo, scene
from tests.support import buffer, load
from tests.windows.support import noise, process

SIZES = np.int32([[50, 31], [9, 60], [16, 20], [1, 1], [50, 60], [7, 12]])


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest"])
def test_restore_undoes_a_fit_as_pillow_would(backend, method):
    fitted, fits = normal(len(SIZES), 16, 20, 2), ["stretch", "letterbox", "pad"]
    statements = [f"{it} = restore(x, size, (50, 60), '{it}', '{method}')" for it in fits]
    statements = [f"by_{it}" for it in statements]
    results = compute(backend, {"x": fitted, "size": SIZES}, statements, [f"by_{it}" for it in fits])
    for fit in fits:
        for image, (height, width), got in zip(fitted, SIZES.tolist(), results[f"by_{fit}"], strict=True):
            _, top, left, rows, columns = place(height, width, Port("x", (16, 20, 2), image.dtype, fit=fit))
            expected = np.zeros((50, 60, 2), np.float32)
            for channel, plane in enumerate(
                image[top : top + rows, left : left + columns].transpose(2, 0, 1)
            ):
                if fit != "pad":
                    plane = np.asarray(
                        Image.fromarray(plane).resize((width, height), Image.Resampling[method.upper()])
                    )
                expected[: plane.shape[0], : plane.shape[1], channel] = plane
            np.testing.assert_allclose(got, expected, atol=1e-4, err_msg=f"{fit} {height} {width}")


@pytest.mark.parametrize("options", ["", ", shortest=25"])
def test_restore_puts_a_crop_back_in_its_place(backend, options):
    """Each pixel holds its own coordinates, and gets them back where the crop has shown it."""
    sizes = np.int32([[50, 31], [30, 60], [50, 45]])
    image = np.indices((50, 60), np.float32).transpose(1, 2, 0) + 1
    statements = [
        f"small = resize(x, (16, 20), 'crop', size=size{options})",
        f"back = restore(small, size, (50, 60), 'crop'{options})",
    ]
    results = compute(backend, {"x": np.stack([image] * 3), "size": sizes}, statements, ["small", "back"])
    for small, back in zip(results["small"], results["back"], strict=True):
        low, high, step = small[1, 1], small[-2, -2], small[8, 8] - small[7, 7]
        inner = ((image > low) & (image < high)).all(2)
        outer = ((image < low - 2 * step) | (image > high + 2 * step)).any(2)
        np.testing.assert_allclose(back[inner], image[inner], atol=0.12)
        assert inner.sum() > 200 and outer.any() and not back[outer].any()


def cornered(batch, room, dtype="uint8", **keys):
    lead = [batch] * bool(batch)
    return load(
        buffer("size", [*lead, 2], "int32"),
        buffer("x", [*lead, *room], dtype),
        buffer("y", [*lead, *room], dtype, size="size", **keys),
        {"compute": "copy", "do": "y = x"},
        inputs=["x", "size"],
        outputs=["y"],
        batch=bool(batch),
    )


@pytest.mark.parametrize(
    ("batch", "room", "dtype", "keys"),
    [
        (None, (50, 60), "uint8", {}),
        (4, (50, 60, 3), "int32", {}),
        (4, (601, 701, 3), "uint8", {}),
        (None, (1024, 1024), "float32", {}),
        (3, (600, 700), "int16", {"pad_to": [1, 7, 64]}),
    ],
)
def test_only_the_corner_is_given(backend, batch, room, dtype, keys):
    sizes = [*SIZES, np.int32(room[:2]), np.int32([0, 5]), np.int32([room[0] + 1, 1]), np.int32([2, -1])]
    items = [{"x": noise(*room, dtype=dtype, seed=at), "size": size} for at, size in enumerate(sizes)]
    with cornered(batch, room, dtype, **keys).compile(backend) as executor:
        *results, high, negative = executor.stream(items, errors="return")
    for item, result in zip(items, results, strict=False):
        np.testing.assert_array_equal(
            result["y"], item["x"][: item["size"][0], : item["size"][1]], strict=True
        )
    assert f"is {room[0] + 1} high and 1 wide, but it has room" in str(high) and isinstance(
        negative, RunError
    )


def test_masks_come_back_at_each_photos_size(backend):
    pipeline = load(
        buffer("size", [2, 2], "int32"),
        buffer("x", [2, 64, 64, 3], "uint8", fit={"mode": "letterbox", "size": "size"}),
        buffer("mask", [2, 100, 100], "bool", size="size"),
        {"compute": "threshold", "do": "mask = restore(x, size, (100, 100), 'letterbox')[..., 0] > 128"},
        inputs=["x"],
        outputs=["mask"],
        batch=True,
    )
    sizes = {"a": (40, 90), "b": (120, 20), "c": (100, 33)}
    folder_of({f"{name}.png": photo(*size, codec="PNG") for name, size in sizes.items()})
    (skipped,) = process(pipeline, "in", "out/*.png", backend, on_error="skip")["skipped"]
    assert skipped["source"] == "in/b.png" and "the height in 'size' is 120" in skipped["error"]
    for name in "ac":
        assert (
            (np.asarray(Image.open(f"out/{name}.png")) > 0) == (scene(*sizes[name])[..., 0] > 128)
        ).mean() > 0.97
    assert process(pipeline, "in/[ac].png", "rows.jsonl", backend)["items"] == 2
    assert [np.shape(it["mask"]) for it in lines("rows.jsonl")] == [sizes["a"], sizes["c"]]
    assert process(pipeline, "in", "out/*.png", backend, on_error="skip", resume=True)["resumed"] == 2
