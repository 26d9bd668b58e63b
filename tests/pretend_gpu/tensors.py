"""Where each tensor is. All are really on the CPU, and a mark on the storage says otherwise.

`Calls` sees torch's Python functions, and so every request for a device. `Operations` sees the ATen
operations under them, those of the backward pass too, and passes the mark from inputs to outputs.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# What ATen makes from nothing, such as a gradient's zeros, would be on its neighbours' device.
ON_GPU, ON_HOST, ANYWHERE = "gpu", "host", "anywhere"
READS_BACK = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose"),
    *("unique_consecutive", "_unique2"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPYING = {"copy_", "_foreach_copy_"}
PRODUCTS = {"mm", "addmm", "bmm", "linear"}


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_batchedtensor(tensor):  # as Gemma builds its mask with vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def place_of(tensor):
    return getattr(storage_of(tensor), "place", ON_HOST)


def mark(tensor, place):
    storage_of(tensor).place = place
    return tensor


def _in_tf32(factor):
    """Cut to 10 bits after the point."""
    return (factor.view(torch.int32) & -(2**13)).view(torch.float32)


def run(operation, args, kwargs):
    is_product = operation.overloadpacket.__name__ in ("mm", "addmm", "bmm")
    uses_tf32 = is_product and torch.backends.cuda.matmul.fp32_precision == "tf32"
    # TF32 is allowed, and not required: cuBLAS chooses a kernel by the shapes.
    if uses_tf32 and args[0].dtype == torch.float32 and args[-2].shape[-2] >= 16:
        args = *args[:-2], *map(_in_tf32, args[-2:])
    if operation is torch.ops.aten.mm.dtype:  # which only CUDA has
        return args[0].to(args[2]) @ args[1].to(args[2])
    if operation is torch.ops.aten.histc.default:  # which only CUDA has for integers
        return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


class Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if name == "set_":
            return operation(*args, **kwargs)
        if operation.is_view:  # it shares a storage and its mark, unless a `reshape` has to copy
            result = operation(*args, **kwargs)
            return mark(result, place_of(args[0])) if isinstance(result, Tensor) else result
        inputs = tensors_in(*args, *kwargs.values())
        places = [place_of(x) for x in inputs]
        # CUDA takes a scalar from the host as it takes a number.
        on_host = [x for x, at in zip(inputs, places, strict=True) if at == ON_HOST and x.dim()]
        if ON_GPU in places:
            self._check(operation, name, args, inputs, on_host)
            place = ON_GPU
        else:
            place = ANYWHERE if not on_host and (ANYWHERE in places or not places) else ON_HOST
        result = run(operation, args, kwargs)
        outputs = tensors_in(result)
        for output in outputs:
            if not any(
                output is x and at != ANYWHERE for x, at in zip(inputs, places, strict=True)
            ):
                mark(output, place)
        if self.gpu.recording is not None:
            self.gpu.recording.append((operation, _pinned(args), kwargs, _pinned(outputs)))
        return result

    def _check(self, operation, name, args, inputs, on_host):
        gpu, first = self.gpu, place_of(inputs[0])
        gpu.check_alive()
        gpu.operations[name] += 1
        indices = tensors_in(args[1]) if name in INDEXING else []
        if name in READS_BACK or any(index.dtype == torch.bool for index in indices):
            gpu.wait(name)
        only_indices = first == ON_GPU and all(any(x is i for i in indices) for x in on_host)
        if on_host and (name in COPYING or only_indices):
            gpu.wait(f"{name} with the host's memory")
        elif on_host:
            gpu.fault(f"mixed devices in {name}")
        elif operation._schema.is_mutable and first == ON_HOST and name not in COPYING:
            gpu.fault(f"{name} writes to the host")
        if name in PRODUCTS and inputs[-1].dtype == torch.bfloat16 and gpu.card.capability < (8, 0):
            gpu.fault(f"bf16 in {name}")


def _pinned(value):
    """A graph holds addresses, so a weight whose `.data` is replaced must not follow."""
    if isinstance(value, list | tuple):
        return [_pinned(x) for x in value]
    return value.detach() if isinstance(value, Tensor) else value


def _device(name):
    return CUDA if isinstance(name, int) else name and torch.device(name)


class Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu") and place_of(args[0]) == ON_GPU:
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[attribute]
            return function(*args)
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(function, *args, **kwargs)
        if (device := _device(kwargs.get("device"))) and device.type == "cuda":
            return self._make_on_gpu(function, args, {**kwargs, "device": CPU})
        if name in ("numpy", "__array__") and place_of(args[0]) == ON_GPU:
            self.gpu.fault("numpy of a CUDA tensor")
        if name == "tolist" and place_of(args[0]) == ON_GPU:
            self.gpu.wait(name)
        result = function(*args, **kwargs)
        if name == "__deepcopy__":
            return mark(result, place_of(args[0]))
        if isinstance(result, Tensor) and not tensors_in(*args, *kwargs.values()):
            mark(result, ON_HOST)
        return result

    def _move(self, function, tensor, *args, **kwargs):
        device = {Tensor.cpu: CPU, Tensor.cuda: CUDA}.get(function) or _device(kwargs.get("device"))
        dtype = kwargs.get("dtype")
        for given in args:
            if isinstance(given, Tensor):
                device, dtype = CUDA if place_of(given) == ON_GPU else CPU, given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                device = _device(given)
        if device and device.type == "meta":
            return function(tensor, *args, **kwargs)
        source = place_of(tensor)
        goal = source if device is None else ON_GPU if device.type == "cuda" else ON_HOST
        moves = (goal == ON_GPU) != (source == ON_GPU)
        if moves and not kwargs.get("non_blocking"):
            self.gpu.wait(f"a copy to the {goal}")
        return mark(tensor.to(dtype or tensor.dtype, copy=moves or kwargs.get("copy", False)), goal)

    def _make_on_gpu(self, function, args, kwargs):
        if kwargs.get("generator") is not None:
            self.gpu.fault("a generator of the CPU")
        made = function(*args, **kwargs)
        is_from_data = function in (torch.tensor, torch.as_tensor)
        if is_from_data and not (isinstance(args[0], Tensor) and place_of(args[0]) == ON_GPU):
            self.gpu.wait("a copy to the gpu")
            made = made.clone()  # it may share the memory of its source
        return mark(made, ON_GPU)
