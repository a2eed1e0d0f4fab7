"""A second device for PyTorch, made of CPU tensors. Like a GPU, it refuses to mix its tensors with the host's.

Importing this changes PyTorch for good, so it needs a process of its own.
"""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
traffic = Counter()
"""`waits`: how often the host needed a value of the device's. `uploaded`: bytes."""

aten = torch.ops.aten
COPIES = {aten._to_copy.default, aten.copy_.default}
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
READ_BACK = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.is_nonzero.default}


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **shape)
        tensor.inner = inner
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), torch.nn.Parameter(copy, copy.requires_grad) if _is_weight(self) else copy)

    def __reduce_ex__(self, protocol):
        """As a GPU's tensor is loaded with `map_location="cpu"`."""
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


def _is_weight(tensor):
    return isinstance(tensor, torch.nn.Parameter)


def _run(operation, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_host = [each for each in tensors if not isinstance(each, OnDevice)]
    to_host = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if operation in TAKE_HOST_INDICES and isinstance(args[0], OnDevice):
        on_host = [each for each in on_host if each.is_floating_point()]
    if operation in COPIES:
        to_host = to_host or (operation is aten.copy_.default and not isinstance(args[0], OnDevice))
        traffic["uploaded"] += 0 if to_host else sum(each.nbytes for each in on_host)
    elif any(each.ndim for each in on_host) or (operation._schema.is_mutable and on_host and on_host[0] is tensors[0]):
        raise RuntimeError(f"{operation} got tensors of two devices")
    traffic["waits"] += operation in READ_BACK or (to_host and operation in COPIES)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    plain_args, plain_kwargs = tree_map(lambda each: each.inner if isinstance(each, OnDevice) else each, (args, kwargs))
    found = operation(*plain_args, **plain_kwargs)
    if operation._schema.is_mutable:  # it returns the tensors that it was given
        given = {id(getattr(each, "inner", each)): each for each in tensors}
        return tree_map(lambda each: given.get(id(each), each), found)
    if to_host:
        return found
    return tree_map(lambda each: OnDevice(each) if isinstance(each, torch.Tensor) else each, found)


def _copy_from(source, target, non_blocking=False):
    return _run(aten.copy_.default, target, source)


_factories = torch.library.Library("aten", "IMPL")
_factories.impl("_copy_from", _copy_from, "PrivateUse1")
for _operation in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.randperm.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _factories.impl(_operation, lambda *args, _op=_operation, **kwargs: _run(_op, *args, **kwargs), "PrivateUse1")
