"""Compiling `kernels.cu`, and the one place that calls NVRTC. It needs no GPU."""

from functools import cache
from importlib.resources import files
from typing import Any

from mil_engine.backends.gpu.device import Device, Kernel
from mil_engine.core.errors import BackendError, first_line, install_hint

SOURCE = files("mil_engine.backends.gpu").joinpath("kernels.cu")


def _result(status: Any, *results: Any) -> Any:
    if status:
        raise BackendError(f"NVRTC gave {status.name}")
    return results[0] if results else None


@cache
def compile_kernels(capability: tuple[int, int]) -> bytes:
    """A cubin for one architecture."""
    try:
        from cuda.bindings import nvrtc

        program = _result(*nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernels.cu", 0, [], []))
    except (ImportError, RuntimeError) as error:
        raise BackendError(f"NVRTC is not installed ({first_line(error)}); {install_hint('gpu')}") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_%d%d" % capability])
        if status:
            text = bytearray(_result(*nvrtc.nvrtcGetProgramLogSize(program)))
            _result(*nvrtc.nvrtcGetProgramLog(program, text))
            reason = text.partition(b"\n")[0].decode()
            raise BackendError(f"NVRTC cannot compile for compute capability {capability[0]}.{capability[1]}: {reason}")
        cubin = bytearray(_result(*nvrtc.nvrtcGetCUBINSize(program)))
        _result(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        _result(*nvrtc.nvrtcDestroyProgram(program))


def load_kernel(device: Device, name: str) -> Kernel:
    return device.kernel(compile_kernels(device.capability), name)
