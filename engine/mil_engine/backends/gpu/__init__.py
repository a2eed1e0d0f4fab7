"""The GPU path: compressed tiles in, features left on the device. docs/gpu.md says which parts have run on one."""
