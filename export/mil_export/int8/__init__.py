"""The int8 encoder: symmetric Q/DQ ONNX, fitted layer by layer to patches of the user's slides."""
