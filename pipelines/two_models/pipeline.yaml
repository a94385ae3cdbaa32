# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A classifier and a segmenter share one preprocessing step. Both only read `pixels`, so they run side
# by side on separate streams. The models are small stand-ins with seeded weights: put your own in their place.
#
#   python pipelines/two_models/export.py      # once: writes the two models
#   gpuflow plan pipelines/two_models/pipeline.yaml
#   gpuflow run pipelines/two_models/pipeline.yaml -i photos=my_photos/ -o logits=logits.npy -o 'masks=masks/*.png'
version: 1
name: two_models
params:
  batch: 4
  side: 128 # of what the models see
  largest: 4096 # side of a photo
batch: true
inputs: [photos]
outputs: [logits, masks]

nodes:
  - {allocate: size, shape: [batch, 2], dtype: int32}
  - allocate: photos
    shape: [batch, side, side, 3]
    dtype: uint8
    fit: {mode: letterbox, size: size}
    init: {random: uniform}
  - compute: to_planes
    do: pixels = (photos / 127.5 - 1).transpose(0, 3, 1, 2)

  # An output that has no buffer yet gets one, with the model's dtype and shape.
  - {infer: classify, model: classifier.onnx, inputs: [pixels], outputs: [logits]}
  - {infer: segment, model: segmenter.onnx, inputs: [pixels], outputs: [odds]}

  # Each mask has its photo's own size, and only so much of the buffer leaves the GPU.
  - {allocate: masks, shape: [batch, largest, largest], dtype: uint8, size: size}
  - compute: enlarge
    do: masks = uint8(round(255 * restore(odds[:, 0, :, :, None], size, (largest, largest), 'letterbox')[..., 0]))

# GPUs multiply float32 as TF32, which keeps about three digits.
expect:
  logits: {reference: "reference.py:logits", atol: 5e-3}
  masks: {reference: "reference.py:masks", atol: 2}
