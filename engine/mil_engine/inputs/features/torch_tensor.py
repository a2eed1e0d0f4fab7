"""A bare tensor or NumPy array in a `.pt` file, read without PyTorch and without running anything from the file."""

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


class _Pickled:
    """Stands in for NumPy's array and dtype, which a crafted state could point at any memory."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def array(self) -> NDArray[Any]:
        _, shape, dtype, by_columns, data = self.state
        if dtype.arguments[0] not in ("f2", "f4", "f8"):
            raise InputError(f"its array is not of floats; {REMEDY}")
        return np.frombuffer(data, dtype.state[1] + dtype.arguments[0]).reshape(shape, order="F" if by_columns else "C")


ALLOWED = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    **dict.fromkeys(("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"), _Pickled),
    **dict.fromkeys(("numpy.ndarray", "numpy.dtype"), _Pickled),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._folder = archive, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        if f"{module}.{name}" not in ALLOWED:
            raise InputError(f"it holds a {module}.{name}, not a plain float tensor; {REMEDY}")
        return ALLOWED[f"{module}.{name}"]

    def persistent_load(self, reference: Any) -> NDArray[Any]:
        _, dtype, key, *_ = reference
        values = np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), dtype)
        if dtype == STORAGE_TYPES["BFloat16Storage"]:  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values


def read_tensor(path: Path) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        tensor = _Unpickler(archive).load()
    if isinstance(tensor, _Pickled):
        return tensor.array()
    if not isinstance(tensor, np.ndarray):
        raise InputError(f"it holds a {type(tensor).__name__}, not a tensor; {REMEDY}")
    return tensor
