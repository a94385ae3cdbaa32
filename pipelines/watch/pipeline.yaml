# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A video -> the example `detect`, on only the frames with motion -> a video with boxes, and a line a frame.
# A still frame keeps the objects that were found last. Boxes are in the pixels of the video that is written.
# Set `height` and `width` to the clip's own, or it is scaled to them between black bars.
#
#   python pipelines/detect/export.py      # once
#   gpuflow run pipelines/watch/pipeline.yaml -i clip.mp4 -o annotated=seen.mp4 -o seen.jsonl
version: 1
name: watch
params:
  height: 1080
  width: 1920
  step: 24 # a pixel has changed if its brightness differs by more than this
  share: 0.002 # and there is motion if more than this share of them has
  side: 640 # this and the next two are for `detect`
  least: 0.9
  most: 16
inputs: [frame]
outputs: [annotated, moved, labels, boxes, kinds]

nodes:
  - {allocate: frame, shape: [height, width, 3], dtype: uint8, fit: letterbox, init: {file: ../detect/sample.jpg}}
  # State: the last frame that had motion, so that a slow change adds up, and what was found in it.
  - {allocate: before, shape: [height, width], dtype: float32, init: -.inf}
  - {allocate: count, shape: [], dtype: int32, init: 0}
  - {allocate: labels, shape: [most], dtype: int32, init: 0, count: count, names: ../detect/objects.txt}
  - {allocate: kinds, like: labels, init: 0, count: count, names: ../detect/labels.txt}
  - {allocate: boxes, shape: [most, 4], dtype: float32, init: 0, count: count}

  - compute: motion
    do: |
      grey = frame.mean(-1)
      moved = mean(abs(grey - before) > step) > share
  - if: moved
    nodes:
      - use: detect
        pipeline: ../detect/pipeline.yaml
        params: {batch: 1, side: side, least: least, most: most}
        inputs: ["frame[None]"]
        outputs: {labels: "labels[None]", boxes: "boxes[None]", kinds: "kinds[None]"}
      - {compute: remember, do: before = grey}
  - compute: draw
    do: annotated = draw_boxes(frame, boxes, count, (0, 255, 0), width=3)

expect:
  annotated: {reference: "reference.py:frame_and_objects", compare: "reference.py:is_outlined"}
  moved: {reference: "reference.py:moved"}
  labels: {reference: "reference.py:objects", compare: "reference.py:same_labels"}
  boxes: {reference: "reference.py:objects", compare: "reference.py:same_boxes"}
  kinds: {reference: "reference.py:objects", compare: "reference.py:same_kinds"}
