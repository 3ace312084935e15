"""The hand-off between OpenCL memory and ONNX Runtime."""
