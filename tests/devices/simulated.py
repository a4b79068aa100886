"""A second device with real values. It refuses CPU tensors as CUDA does, and float64 as MPS does.

Registering it changes torch for the whole process, so its tests have a process of their own.
"""

from functools import cache, partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
FACTORIES = (
    *("empty.memory_format", "empty_strided", "zeros", "ones", "full", "scalar_tensor"),
    *("arange", "arange.start", "arange.start_step", "linspace", "eye", "eye.m"),
    *("rand", "randn", "randperm", "randint", "randint.low"),
)


class OnDevice(torch.Tensor):
    """To torch it is on the device. Its values are in `held`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        self = cls._make_wrapper_subclass(
            cls,
            held.shape,
            held.stride(),
            held.storage_offset(),
            dtype=held.dtype,
            device=f"{NAME}:0",
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = _run(op, *args, **(kwargs or {}))
        if op.overloadpacket is aten._to_copy:
            return result
        return return_and_correct_aliasing(op, args, kwargs or {}, result)

    def __repr__(self):
        return f"{self.held!r} on {NAME}"

    def tolist(self):
        return self.held.tolist()

    def __tensor_flatten__(self):  # with which torch moves a module's parameters by swapping them
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *rest):
        return OnDevice(inner["held"])


def _run(op, *args, **kwargs):
    _refuse_mixing(op, args, kwargs)
    args, kwargs = tree_map_only(OnDevice, lambda x: x.held, (args, kwargs))
    stays = True
    if kwargs.get("device") is not None:
        stays, kwargs["device"] = kwargs["device"].type == NAME, torch.device("cpu")
    if op.overloadpacket is aten._to_copy and not stays and kwargs.get("dtype") == torch.float64:
        raise TypeError("This device has no float64. Move to the CPU first.")
    result = op(*args, **kwargs)
    return (
        tree_map_only(torch.Tensor, OnDevice, result)
        if stays and op is not aten.copy_.default
        else result
    )


def _refuse_mixing(op, args, kwargs):
    """As on CUDA, a CPU tensor may be copied, or be an index or a lone number."""
    if op is aten.copy_.default:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got a generator of the CPU.")
    if op.overloadpacket in TAKE_CPU_INDICES:
        args = args[0], *args[2:]
    for x in tree_leaves((args, kwargs)):
        if isinstance(x, torch.Tensor) and not isinstance(x, OnDevice) and x.ndim:
            raise RuntimeError(f"{op} got tensors on two devices, {NAME} and {x.device}.")
    if op._schema.is_mutable and torch.is_tensor(args[0]) and not isinstance(args[0], OnDevice):
        raise RuntimeError(f"{op} would write from {NAME} to the CPU.")


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


@cache
def register():
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    for name in FACTORIES:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(_run, op), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    return library  # its kernels last as long as it does
