"""Batched JPEG decoding on the GPU, and the one place that calls nvJPEG."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

from mil_engine.backends.gpu.device import Device, Stream
from mil_engine.core.errors import BackendError, first_line, install_hint
from mil_engine.inputs.slides.jpeg import RGB_MARKER

# From nvjpeg.h.
BACKEND_GPU_HYBRID, BACKEND_HARDWARE = 2, 3
OUTPUT_RGBI, OUTPUT_UNCHANGEDI = 5, 10
FLAGS_BITSTREAM_STRICT, FLAGS_UPSAMPLING_WITH_INTERPOLATION = 1 << 2, 1 << 5


class Image(ctypes.Structure):
    _fields_ = (("channel", c_void_p * 4), ("pitch", c_size_t * 4))


SIGNATURES = {
    "nvjpegCreateEx": (c_int, c_void_p, c_void_p, c_uint, POINTER(c_void_p)),
    "nvjpegDestroy": (c_void_p,),
    "nvjpegJpegStateCreate": (c_void_p, POINTER(c_void_p)),
    "nvjpegJpegStateDestroy": (c_void_p,),
    "nvjpegDecodeBatchedInitialize": (c_void_p, c_void_p, c_int, c_int, c_int),
    "nvjpegDecodeBatched": (c_void_p, c_void_p, POINTER(c_char_p), POINTER(c_size_t), POINTER(Image), c_void_p),
}


@cache
def library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(f"nvJPEG is not installed ({first_line(error)}); {install_hint('gpu')}") from error
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    return loaded


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise BackendError(f"{name} gave status {status}")


class NvJpeg:
    """Uses the JPEG hardware of the cards that have it (A100, H100), and CUDA cores on the rest."""

    def __init__(self, device: Device) -> None:
        self._device, self._handle, self._state = device, c_void_p(), c_void_p()
        self._ready_for: tuple[int, int] | None = None
        flags = FLAGS_BITSTREAM_STRICT | FLAGS_UPSAMPLING_WITH_INTERPOLATION
        try:
            _call("nvjpegCreateEx", BACKEND_HARDWARE, None, None, flags, byref(self._handle))
        except BackendError:
            _call("nvjpegCreateEx", BACKEND_GPU_HYBRID, None, None, flags, byref(self._handle))
        _call("nvjpegJpegStateCreate", self._handle, byref(self._state))

    def decode(self, streams: Sequence[bytes], addresses: Sequence[int], width: int, stream: Stream) -> None:
        """Decode each stream to interleaved RGB at its address, and wait. The caller has checked their sizes."""
        count = len(streams)
        # Aperio's samples are RGB already. Asking for no conversion works whether or not nvJPEG reads the marker.
        output = OUTPUT_UNCHANGEDI if streams[0].startswith(RGB_MARKER, 2) else OUTPUT_RGBI
        images = (Image * count)()
        for image, address in zip(images, addresses, strict=True):
            image.channel[0], image.pitch[0] = address, 3 * width
        data, lengths = (c_char_p * count)(*streams), (c_size_t * count)(*map(len, streams))
        if self._ready_for != (count, output):
            _call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, output)
        self._ready_for = None  # a failed batch needs that call again
        try:
            _call("nvjpegDecodeBatched", self._handle, self._state, data, lengths, images, stream.handle)
        finally:
            self._device.await_stream(stream)
        self._ready_for = count, output

    def close(self) -> None:
        _call("nvjpegJpegStateDestroy", self._state)
        _call("nvjpegDestroy", self._handle)
