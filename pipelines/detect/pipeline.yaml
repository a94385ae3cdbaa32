# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Photos at their own sizes -> DETR -> boxes -> crops of the original pixels -> ResNet-18 -> names.
#
#   python pipelines/detect/export.py      # once: fetches 210 MB, writes both models and their names
#   gpuflow run pipelines/detect/pipeline.yaml -i my_photos/ -o found.jsonl
version: 1
name: detect
params:
  batch: 8
  largest: 4096 # side of a photo; raise it for larger ones
  side: 640 # of what DETR sees
  least: 0.9 # score of an object
  most: 16 # objects in a photo: the likeliest are kept
  engine: auto # or torch, onnxruntime, tensorrt
  mean: [123.675, 116.28, 103.53]
  deviation: [58.395, 57.12, 57.375]
batch: true
inputs: [photos]
outputs: [labels, scores, boxes, kinds]

nodes:
  - {allocate: size, shape: [batch, 2], dtype: int32}
  - {allocate: photos, shape: [batch, largest, largest, 3], dtype: uint8, fit: {mode: pad, size: size}, init: {file: sample.jpg}}
  - {allocate: count, shape: [batch], dtype: int32}
  - {allocate: labels, shape: [batch, most], dtype: int32, count: count, names: objects.txt}
  - {allocate: kinds, like: labels, count: count, names: labels.txt}
  - compute: prepare
    do: pixels = float16((resize(photos, (side, side), size=size) - mean) / deviation).transpose(0, 3, 1, 2)
  - {infer: detr, model: detr, engine: "{engine}", inputs: [pixels], outputs: {logits: logits, pred_boxes: places}}
  - compute: select
    do: |
      odds = softmax(float32(logits))[..., :-1]
      best, at = topk(odds.max(-1), most)
      found = sum(best > least, 1)
      box = side * float32(take_along_axis(places, at[..., None], 1))
      corners = unfit(box[..., [0, 1, 0, 1]] + box[..., [2, 3, 2, 3]] * [-0.5, -0.5, 0.5, 0.5], size, (side, side))
      labels = take_along_axis(argmax(odds, -1), at, 1)[:, :found]
      scores = best[:, :found]
      boxes = corners[:, :found]
  - compute: cut # the whole batch's crops, side by side
    do: |
      rows, total = find(best.reshape(-1) > least, best.size)
      cuts = crop(photos, corners, (224, 224), size=size, found=found).reshape(-1, 224, 224, 3)[rows]
      crops = float16((cuts - mean) / deviation).transpose(0, 3, 1, 2)[:total]
  - {infer: resnet, model: resnet18, engine: "{engine}", inputs: ["crops[:total]"], outputs: [votes],
     buckets: [batch, 2 * batch, 4 * batch, 8 * batch, 100 * batch]}
  - compute: name
    do: kinds = argmax(votes, 1)[(cumsum(found) - found)[:, None] + arange(most)][:, :found]

expect:
  labels: {reference: "reference.py:objects", compare: "reference.py:same_labels"}
  scores: {reference: "reference.py:objects", compare: "reference.py:same_scores"}
  boxes: {reference: "reference.py:objects", compare: "reference.py:same_boxes"}
  kinds: {reference: "reference.py:objects", compare: "reference.py:same_kinds"}
