# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A classifier and a segmenter share one preprocessing step. Both only read `pixels`, so they run side
# by side on separate streams. The models are small stand-ins with seeded weights: put your own in their place.
#
#   python pipelines/two_models/export.py      # once: writes the two models
#   gpuflow plan pipelines/two_models/pipeline.yaml
#   gpuflow run pipelines/two_models/pipeline.yaml -i photos=my_photos/ -o logits=logits.npy -o masks=masks/
version: 1
name: two_models
params: {batch: 4, size: 128}
batch: true
inputs: [photos]
outputs: [logits, masks]

nodes:
  - allocate: photos
    shape: [batch, size, size, 3]
    dtype: uint8
    fit: letterbox
    init: {random: uniform}
  - compute: to_planes
    do: pixels = (photos / 127.5 - 1).transpose(0, 3, 1, 2)

  # An output that has no buffer yet gets one, with the model's dtype and shape.
  - {infer: classify, model: classifier.onnx, inputs: [pixels], outputs: [logits]}
  - {infer: segment, model: segmenter.onnx, inputs: [pixels], outputs: [masks]}

# GPUs multiply float32 as TF32, which keeps about three digits.
expect:
  logits: {reference: "reference.py:logits", atol: 5e-3}
  masks: {reference: "reference.py:masks", atol: 5e-3}
