"""One frame on the host, from the state before it. The objects come from the reference of `detect`."""

import runpy
from pathlib import Path

import numpy as np

DETECT = runpy.run_path(str(Path(__file__).parents[1] / "detect" / "reference.py"))
same_labels, same_boxes, same_kinds = (DETECT[f"same_{part}"] for part in ("labels", "boxes", "kinds"))


def moved(frame, before, step, share):
    return np.mean(abs(frame.mean(-1, np.float32) - before) > step) > share


def objects(frame, before, step, share, side, least, most, count, labels, boxes, kinds):
    if moved(frame, before, step, share):
        return DETECT["objects"](frame, np.array(frame.shape[:2]), side, least, most)
    return [DETECT["Object"](labels[n], None, (boxes[n], 0), [kinds[n]], True) for n in range(count)]


def frame_and_objects(frame, before, step, share, side, least, most, count, labels, boxes, kinds):
    return frame, objects(frame, before, step, share, side, least, most, count, labels, boxes, kinds)


def is_outlined(annotated, frame_and_objects):
    """Green runs along each sure object's box, and nothing else has changed."""
    frame, objects = frame_and_objects
    (y, x), green = np.indices(frame.shape[:2], sparse=True), (annotated == (0, 255, 0)).all(-1)
    outlines = np.zeros_like(green)
    for it in objects:
        (left, top, right, bottom), error = it.box
        depth = np.minimum(np.minimum(x - left, right - x), np.minimum(y - top, bottom - y))
        outlines |= (near := abs(depth) <= error + 4)
        assert not it.sure or (green & near).sum() >= right - left + bottom - top, "a box is missing"
    return ((annotated == frame).all(-1) | (green & outlines)).all()
