"""A bare tensor in a `.pt` file, read without PyTorch and without running anything from the file."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.errors import InputError

STORAGE_TYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "BFloat16Storage": "<u2"}
REMEDY = "save the features alone, with torch.save(tensor, path)"


def _tensor(storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Any:
    if np.prod(shape, dtype=float) > storage.size:
        raise InputError("its tensor is larger than its data; copy the file again")
    item = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * item, [stride * item for stride in strides])


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._folder = archive, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        allowed = {("torch._utils", "_rebuild_tensor_v2"): _tensor, ("collections", "OrderedDict"): OrderedDict}
        if (module, name) not in allowed:
            raise InputError(f"it holds a {module}.{name}, not a plain float tensor; {REMEDY}")
        return allowed[module, name]

    def persistent_load(self, reference: Any) -> NDArray[Any]:
        _, dtype, key, *_ = reference
        values = np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), dtype)
        if dtype == STORAGE_TYPES["BFloat16Storage"]:  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values


def read_tensor(path: Path) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        tensor = _Unpickler(archive).load()
    if not isinstance(tensor, np.ndarray):
        raise InputError(f"it holds a {type(tensor).__name__}, not a tensor; {REMEDY}")
    return tensor
