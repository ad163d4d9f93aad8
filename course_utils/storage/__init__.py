"""What is written to disk: checkpoints, ONNX files and result rows."""
