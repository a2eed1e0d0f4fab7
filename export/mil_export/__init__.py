"""Checkpoint to bundle: ONNX, TensorRT engines, and the checks that they match PyTorch."""
