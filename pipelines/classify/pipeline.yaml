# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Photos -> resize and normalise -> pretrained ResNet-18 -> softmax and top 5, all on the GPU.
# Photos of any size and number go in; one result for each comes out, in order.
#
#   python pipelines/classify/export.py      # once: fetches the weights, writes resnet18.onnx
#   gpuflow run pipelines/classify/pipeline.yaml -i photos=my_photos/ -o classes=classes.npy
#
# With ImageNet's names, a line for each photo:
#
#   gpuflow run pipelines/classify/pipeline.yaml -p names=labels.txt -p batch=64 -i my_photos/ -o found.jsonl
#
# For PyTorch, run export.py with --pt2 and add -p model=resnet18.pt2.
version: 1
name: classify
params:
  batch: 8
  engine: auto # or tensorrt, onnxruntime, torch
  model: resnet18.onnx # relative to this file
  names: "" # export.py writes labels.txt
batch: true
inputs: [photos]
outputs: [classes, scores]

nodes:
  - allocate: photos
    shape: [batch, 256, 256, 3]
    dtype: uint8
    fit: crop
    init: {random: uniform, low: 0, high: 256}
  - {allocate: pixels, shape: [batch, 3, 224, 224], dtype: float16}
  - {allocate: classes, shape: [batch, 5], dtype: int32, names: "{names}"}
  - {allocate: scores, shape: [batch, 5], dtype: float32}

  - compute: preprocess
    do: |
      centred = resize(photos, (224, 224), antialias=False) - 255 * [0.485, 0.456, 0.406]
      pixels = (centred * (1 / 255 / [0.229, 0.224, 0.225])).transpose(0, 3, 1, 2)

  - infer: resnet
    model: "{model}"
    engine: "{engine}"
    inputs: {pixels: pixels}
    outputs: {logits: logits}

  - compute: top
    do: scores, classes = topk(softmax(logits.astype(float32)), 5)

# The model runs in float16, so engines differ a little and close classes may change places.
expect:
  classes: {reference: "reference.py:probabilities", compare: "reference.py:are_likeliest"}
  scores: {reference: "reference.py:scores", rtol: 0.05}
