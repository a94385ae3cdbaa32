"""ONNX files, whichever engine runs them."""
