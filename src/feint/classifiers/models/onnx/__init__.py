"""ONNX classifiers, run with ONNX Runtime."""
