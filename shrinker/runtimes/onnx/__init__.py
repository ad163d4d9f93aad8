"""ONNX files, and ONNX Runtime on the CPU."""
