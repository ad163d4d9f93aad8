"""A device that computes on the CPU under a GPU's rules. PyTorch loads it when this folder is on PYTHONPATH.

Like CUDA, it refuses to mix with CPU tensors or generators, and to turn into NumPy. Like Apple's MPS, it has no
float64 and lacks some decompositions. Its tensors are ordinary ones, whose storage points into a CPU storage.
"""

import warnings
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

NAME = "simulated"
MISSING = {"_linalg_eigh", "linalg_eig", "linalg_lstsq", "cholesky_inverse", "_cholesky_solve_helper"}
TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
# They only rearrange sizes and strides, so the CPU's kernels serve as they are.
VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
VIEWS += ("set_.source_Storage_storage_offset",)
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten, libraries = torch.ops.aten, []


class Backend(backend_registration._DummyBackendModule):
    waits = 0
    """How often Python would have waited for a real GPU."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    return storage


def point_at(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *place)


def on_device(host):
    if host.dtype == torch.float64:
        raise TypeError("Cannot make a float64 tensor on the simulated GPU, as on MPS. Move it to the CPU first.")
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), device_storage(host.untyped_storage()), host)


def on_host(tensor):
    """The same memory, as a CPU tensor."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().host, *place)


def compute(operator, *arguments, **options):
    name, originals = operator.overloadpacket.__name__, {}
    if name in MISSING:
        raise NotImplementedError(f"{name} is not implemented for the simulated GPU, as for MPS.")
    Backend.waits += name in WAITING

    def lowered(value, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [lowered(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if value.device.type == NAME:
            host = on_host(value)
            originals[id(host)] = host, value
            return host
        if value.ndim and not may_be_on_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and cpu in {name}")
        Backend.waits += value.ndim > 0
        return value

    def raised(value):
        if id(value) in originals:
            return originals[id(value)][1]
        return on_device(value) if isinstance(value, torch.Tensor) else value

    if name.endswith("_") and getattr(arguments[0], "is_cpu", False):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} writes to a cpu tensor")
    if any(isinstance(value, int | float) for value in arguments[:2]):  # a number may stand in a tensor's place
        operator = operator.overloadpacket
    result = operator(
        *(lowered(value, place == 1 and name in TAKE_CPU_INDICES) for place, value in enumerate(arguments)),
        **{key: lowered(value) for key, value in options.items()},
    )
    for host, tensor in originals.values():
        memory = host.untyped_storage()
        if memory.data_ptr() != tensor.untyped_storage().data_ptr() or host.shape != tensor.shape:  # it was resized
            point_at(tensor, device_storage(memory), host)
    return raised(result) if isinstance(result, torch.Tensor) else tree_map(raised, result)


def copy(source, target, non_blocking=False):
    Backend.waits += source.is_cpu or target.is_cpu
    (target if target.is_cpu else on_host(target)).copy_(source if source.is_cpu else on_host(source))
    return target


def operator_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch.accelerator.synchronize = lambda device=None: setattr(Backend, "waits", Backend.waits + 1)
    torch._tensor_str.tensor_totype = torch.Tensor.float  # printing would use float64
    torch.autograd.set_multithreading_enabled(False)
    kernels = {name: partial(operator_named(name).redispatch, CPU_KEYS) for name in VIEWS}
    kernels["_copy_from"] = copy
    kernels["_to_copy"] = lambda tensor, non_blocking=False, **form: aten._to_copy.default.redispatch(
        CPU_KEYS, tensor, **form
    )
    kernels["set_.source_Storage"] = lambda tensor, storage: tensor.set_(
        storage, 0, (storage.nbytes() // tensor.itemsize,)
    )
    kernels["set_.source_Tensor"] = lambda tensor, other: point_at(tensor, other.untyped_storage(), other)
    for name in ("_convolution", "convolution_backward", "native_batch_norm", "add.Tensor", "mul.Tensor", "div.Tensor"):
        kernels[name] = partial(compute, operator_named(name))
    libraries.extend(torch.library.Library(name, "IMPL") for name in ("aten", "_"))
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            libraries[0].impl(name, kernel, "PrivateUse1")
        # Moving a layer swaps its parameters' data, which PyTorch allows only between its own devices.
        libraries[0].impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    libraries[1].fallback(compute, "PrivateUse1")
    libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    # A device that is written in Python has no allocator, so storages are made here.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda old: device_storage(old.host.clone()) if old.device.type == NAME else clone(old)
    torch.serialization.register_package(
        0, lambda _: None, lambda host, place: device_storage(host) if place.startswith(NAME) else None
    )
