import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image, ImageDraw

from gpuflow.data.images.fit import place
from gpuflow.errors import RunError
from gpuflow.ports import Port
from tests.compute.harness import assert_same, check, compute, integers, pipeline

FITS = ("stretch", "crop", "letterbox")


def photo(*shape):
    return integers(*shape, low=0, high=256, dtype=np.uint8)


def placed(height, width, shape, fit):
    return place(height, width, Port("image", shape, np.dtype(np.float32), False, fit))


def by_pillow(image, shape, fit, fill=0):
    box, row, column, height, width = placed(*image.shape[:2], shape, fit)
    canvas = np.full((*shape, image.shape[2]), fill, np.float32)
    for channel in range(image.shape[2]):
        plane = Image.fromarray(image[..., channel].astype(np.float32))
        canvas[row : row + height, column : column + width, channel] = plane.resize(
            (width, height), Image.BILINEAR, box
        )
    return canvas


def by_onnxruntime(operator, inputs, result_type, **attributes):
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(data.dtype), data.shape)
        for name, data in inputs.items()
        if name.strip()
    ]
    node = helper.make_node(operator, list(map(str.strip, inputs)), ["result"], **attributes)
    graph = helper.make_graph(
        [node], operator, described, [helper.make_tensor_value_info("result", result_type, None)]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {name: data for name, data in inputs.items() if name.strip()})[0]


def random_boxes(*shape, reach=100, seed=0):
    random = np.random.default_rng(seed)
    corner = random.uniform(-0.1 * reach, 0.8 * reach, (*shape, 2))
    return np.concatenate([corner, corner + random.uniform(1, 0.5 * reach, (*shape, 2))], -1).astype(
        np.float32
    )


def test_resize_is_pillows_with_each_fit(backend):
    arrays = {"wide": photo(37, 91, 3), "tall": photo(2, 50, 13, 1)}
    cases = {}
    for fit in FITS:
        for shape in ((16, 20), (64, 47)):
            cases[f"resize(wide, {shape}, '{fit}', 114)"] = by_pillow(arrays["wide"], shape, fit, 114)
        cases[f"resize(tall, (24, 24), fit='{fit}')"] = np.stack(
            [by_pillow(it, (24, 24), fit) for it in arrays["tall"]]
        )
    check(backend, arrays, cases, tolerance=2e-3)


def test_resize_without_antialias_takes_two_pixels_each_way(backend):
    image, cases = photo(2, 45, 64, 3), {}
    for shape in ((20, 17), (80, 64)):
        inputs = {"x": image.astype(np.float32), "": None, " ": None, "sizes": np.int64([2, *shape, 3])}
        cases[f"resize(image, {shape}, antialias=False)"] = by_onnxruntime(
            "Resize", inputs, TensorProto.FLOAT, mode="linear"
        )
    inputs = {"x": image[:, :9, :30].astype(np.float32), "": None, " ": None, "sizes": inputs["sizes"]}
    cases[f"resize(image, {shape}, antialias=False, size=corner)"] = by_onnxruntime(
        "Resize", inputs, TensorProto.FLOAT, mode="linear"
    )
    check(backend, {"image": image, "corner": np.int32([9, 30])}, cases, tolerance=2e-3)


def test_a_size_makes_the_corner_the_image_and_unfit_goes_back(backend):
    sizes = np.int32([[60, 33], [9, 70], [64, 80], [0, 0]])
    arrays = {"images": photo(4, 64, 80, 3), "sizes": sizes, "boxes": random_boxes(4, 5, reach=24)}
    statements = [f"{fit} = resize(images, (24, 32), '{fit}', size=sizes)" for fit in FITS]
    statements += [f"back_{fit} = unfit(boxes, sizes, (24, 32), '{fit}')" for fit in FITS]
    statements += ["sharp = resize(images, (24, 32), antialias=False, size=sizes)"]
    outputs = ["sharp", *FITS, *(f"back_{fit}" for fit in FITS)]
    with pipeline(arrays, statements, outputs).compile(backend) as executor:
        results = executor.run(arrays)
        with pytest.raises(RunError, match="the width in 'size' is 81, but must lie between 0 and 80"):
            executor.run(arrays | {"sizes": sizes + np.int32([0, 1])})
    assert [image.any() for image in results["sharp"]] == [True, True, True, False]
    for fit in FITS:
        assert not results[fit][3].any()  # as in the padding of a short batch
        for number, (height, width) in enumerate(sizes[:3].tolist()):
            expected = by_pillow(arrays["images"][number, :height, :width], (24, 32), fit)
            assert_same(results[fit][number], expected, fit, 2e-3)
            (left, top, right, bottom), row, column, rows, columns = placed(height, width, (24, 32), fit)
            scale = [(right - left) / columns, (bottom - top) / rows] * 2
            back = (arrays["boxes"][number] - [column, row] * 2) * scale + [left, top] * 2
            assert_same(
                results[f"back_{fit}"][number],
                back.clip(0, [width, height] * 2).astype(np.float32),
                fit,
                1e-4,
            )


def kept_by_onnxruntime(boxes, scores, iou, least, most):
    inputs = {"boxes": boxes[None], "scores": scores[None, None], "most": np.int64([most])}
    inputs |= {"iou": np.float32([iou]), "least": np.float32([least])}
    return by_onnxruntime("NonMaxSuppression", inputs, TensorProto.INT64)[:, 2].tolist()


def test_nms_is_onnxruntimes(backend):
    random = np.random.default_rng(0)
    boxes, scores = random_boxes(2, 333), random.integers(0, 200, (2, 333)).astype(np.float32) / 200
    classes = integers(2, 333, low=0, high=3)
    statements = [
        "a, found_a = nms(boxes, scores, most=400)",
        "b, found_b = nms(boxes, scores, iou=0.3, least=0.4, most=20)",
        "c, found_c = nms(boxes, scores, 0.2, most=100, classes=classes)",
        "d, found_d = nms(boxes[0], scores[0], least=2)",
        "e, found_e = nms(boxes[:1], where(arange(333) < 40, nan, scores[:1]), least=0.9)",
    ]
    arrays = {"boxes": boxes, "scores": scores, "classes": classes}
    results = compute(
        backend, arrays, statements, [f"{it}{name}" for name in "abcde" for it in ("", "found_")]
    )
    apart = boxes + 256 * classes[..., None].astype(np.float32)
    for name, corners, *settings in (
        ("a", boxes, 0.5, -1, 400),
        ("b", boxes, 0.3, 0.4, 20),
        ("c", apart, 0.2, -1, 100),
    ):
        for image in range(2):
            kept = kept_by_onnxruntime(corners[image], scores[image], *settings)
            assert results[name][image].tolist() == kept + [0] * (settings[-1] - len(kept))
            assert results[f"found_{name}"][image] == len(kept)
    assert results["found_e"].tolist() == [
        len(kept_by_onnxruntime(boxes[0, 40:], scores[0, 40:], 0.5, 0.9, 100))
    ]
    assert results["found_d"] == 0 and not results["d"].any()


def by_roi_align(image, boxes, shape):
    inputs = {
        "x": image.transpose(2, 0, 1)[None].astype(np.float32),
        "boxes": boxes,
        "of": np.zeros(len(boxes), np.int64),
    }
    found = by_onnxruntime(
        "RoiAlign", inputs, TensorProto.FLOAT, output_height=shape[0], output_width=shape[1]
    )
    return found.transpose(0, 2, 3, 1)


def test_crop_is_roi_align(backend):
    images, boxes = photo(2, 60, 70, 3), random_boxes(2, 6, reach=80)
    boxes[0, 0], wild = (
        [-200, -90, 400, 300],
        np.float32([[np.nan, 0, 9, 9], [-1e30, 0, 1e30, 9], [9, 9, 2, 2]]),
    )
    arrays = {
        "images": images,
        "boxes": boxes,
        "found": np.int32([6, 2]),
        "sizes": np.int32([[60, 70], [31, 40]]),
        "wild": wild,
    }
    corner = np.stack(
        [by_roi_align(images[0], boxes[0], (7, 5)), by_roi_align(images[1, :31, :40], boxes[1], (7, 5))]
    )
    corner[1, 2:] = 0
    cases = {
        "crop(images[1], boxes[1], (32, 32))": by_roi_align(images[1], boxes[1], (32, 32)),
        "crop(images, boxes, (7, 5), size=sizes, found=found)": corner,
        "crop(images[0], wild, (4, 4))": np.zeros((3, 4, 4, 3), np.float32),
    }
    check(backend, arrays, cases, tolerance=5e-3)


def test_crops_past_a_count_are_zero_and_the_others_unchanged(backend):
    arrays = {"image": photo(60, 70, 3), "boxes": random_boxes(1, 6, reach=80)[0], "n": np.int32(2)}
    statements = ["cut = float16(crop(image, boxes, (8, 8)))[::-1][:n]", "full = cut + 0"]
    whole = compute(backend, arrays, ["whole = float16(crop(image, boxes, (8, 8)))[::-1]"], ["whole"])[
        "whole"
    ]
    whole[2:] = 0
    assert_same(compute(backend, arrays, statements, ["full"])["full"], whole)


def test_outlines_are_pillows(backend):
    images, boxes, found = photo(2, 50, 60, 3), random_boxes(2, 4, reach=50), np.int32([4, 1])
    boxes[..., 2:] += 8
    drawn = []
    for image, own, count in zip(images, np.rint(boxes), found, strict=True):
        drawn.append(Image.fromarray(image))
        for x1, y1, x2, y2 in own[:count]:
            ImageDraw.Draw(drawn[-1]).rectangle((x1, y1, x2 - 1, y2 - 1), outline=(255, 0, 9), width=3)
    cases = {"draw_boxes(images, boxes, found, [255, 0, 9], width=3)": np.stack(drawn)}
    check(backend, {"images": images, "boxes": boxes, "found": found}, cases)
