"""A second torch device, "standin", which computes on the CPU and is as strict as CUDA.

It refuses mixed devices, CPU generators, `.numpy()` and operators that CUDA lacks, and it counts
kernel launches and waits for the device. It shows nothing of speed, TF32 or races.
"""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
_setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)

_WAITS = {
    "_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2",
    "unique_dim", "unique_consecutive", "bincount", "_linalg_check_errors", "_linalg_svd",
    "_linalg_eigh", "linalg_lstsq", "linalg_pinv",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "mv", "addmm", "baddbmm", "dot"}
_aten = torch.ops.aten  # The wrapper would lose a view's lazy sign, so apply it at once.
_LAZY = {
    _aten._conj.default: _aten._conj_physical.default,
    _aten._neg_view.default: _aten.neg.default,
}
_KERNELS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@dataclass
class Count:
    """What a real device would have been asked to do."""

    launches: int = 0
    wait_sites: Counter[str] = field(default_factory=Counter)

    def reset(self):
        self.launches = 0
        self.wait_sites.clear()

    @property
    def waits(self):
        return self.wait_sites.total()


class OnDevice(torch.Tensor):
    """A CPU tensor that says it is on the stand-in."""

    held: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                held.shape,
                held.stride(),
                held.storage_offset(),
                dtype=held.dtype,
                device=DEVICE,
            )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(Count(), op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{NAME}:{self.held!r}"


def _site():
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def _check(op, name, args, leaves):
    indices = [i for i in args[1] if i is not None] if name in _INDEXING else []
    strays = [
        t for t in leaves if type(t) is torch.Tensor and t.ndim and all(t is not i for i in indices)
    ]
    if strays and name not in ("_to_copy", "copy_"):
        raise RuntimeError(f"{op}: expected all tensors on one device, found {NAME} and cpu")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{op}: a CPU generator cannot fill a tensor on {NAME}")
    if name in _PRODUCTS and not args[0].is_floating_point() and not args[0].is_complex():
        raise RuntimeError(f"{op}: CUDA has no integer matrix product")
    if not any(op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key)) for key in _KERNELS):
        raise RuntimeError(f"{op} has no CUDA kernel")


def _run(count, op, args, kwargs):
    leaves, name, target = (
        tree_leaves((args, kwargs)),
        op.overloadpacket.__name__,
        kwargs.get("device"),
    )
    mine = [leaf for leaf in leaves if isinstance(leaf, OnDevice)]
    if not mine and not any(
        isinstance(leaf, torch.device) and leaf.type == NAME for leaf in leaves
    ):
        return op(*args, **kwargs)
    op = _LAZY.get(op, op)
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        with _Mode(count):
            return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    _check(op, name, args, leaves)

    def lower(leaf):
        if isinstance(leaf, torch.device) and leaf.type == NAME:
            return torch.device("cpu")
        return leaf.held if isinstance(leaf, OnDevice) else leaf

    out = op(*tree_map(lower, args), **tree_map(lower, kwargs))
    leaving = (target is not None and target.type == "cpu") or (
        name == "copy_" and not isinstance(args[0], OnDevice)
    )
    crossing = name in ("_to_copy", "copy_") and (
        leaving or not isinstance(args[name == "copy_"], OnDevice)
    )
    awkward = name in _INDEXING and any(
        i is not None and (i.dtype == torch.bool or i.is_cpu) for i in args[1]
    )
    if name in _WAITS or awkward or (crossing and not kwargs.get("non_blocking")):
        count.wait_sites[_site()] += 1
    if leaving:
        return out
    if not op.is_view and not name.startswith(("empty", "new_empty", "_unsafe_view")):
        count.launches += 1
    raised = tree_map(lambda t: OnDevice(t) if isinstance(t, torch.Tensor) else t, out)
    return return_and_correct_aliasing(op, args, kwargs, raised) if mine else raised


class _Mode(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(self.count, op, args, kwargs or {})


class _FromLists(torch.overrides.TorchFunctionMode):
    """Tensors made from Python data skip the dispatcher, so make them on the CPU and copy."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            func, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": DEVICE} | kwargs,
            )
        making = func in (torch.tensor, torch.as_tensor) and NAME in str(kwargs.get("device"))
        if making and not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(
            args[0], OnDevice
        ):
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            keys = tuple(torch.tensor(key) if isinstance(key, list) else key for key in keys)
            values = [
                torch.tensor(v, dtype=args[0].dtype) if isinstance(v, int | float) else v
                for v in args[2:]
            ]
            args = (args[0], keys, *values)
        return func(*args, **kwargs)


@contextlib.contextmanager
def device():
    """Inside this, "standin" is a device."""
    count = Count()
    with _FromLists(), _Mode(count):
        yield count
