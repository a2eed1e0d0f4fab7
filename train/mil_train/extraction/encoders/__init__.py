"""Patch encoders in PyTorch: the presets, loading them, and running them inside the engine's pipeline."""
