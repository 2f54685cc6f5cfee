"""A CUDA device for machines without one: tensors hold real CPU values, and their storages are marked as on the GPU.

Complete jobs run through our CUDA branches and DeepSpeed's. Device mismatches raise, and operations, host
synchronizations and collectives are counted. It doesn't model speed, streams or the allocator. `install` patches the
process permanently, so only subprocesses call it.
"""

import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.operations import launches_kernel

DEVICE_BYTES = 80 * 2**30
SYNCHRONIZING_OPERATIONS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
# One kernel in each pass on a GPU, and several on a CPU.
FUSED_FUNCTIONS = {F.scaled_dot_product_attention, F.dropout, F.rms_norm}

state = SimpleNamespace(
    counts=Counter(),  # "operations", "operations in graphs", "collectives", and "synchronizations" by package
    graph=None,  # the one being captured
    is_counting=True,
    computes_values=True,  # False skips replays and stubs the fused kernels, so that the counts are a GPU's
    device_index=0,
    control_group=None,
)


class DeviceMismatchError(RuntimeError):
    pass


@contextmanager
def disable_modes():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def disable_counting():
    was_counting, state.is_counting = state.is_counting, False
    try:
        yield
    finally:
        state.is_counting = was_counting


def get_storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def get_device_type(tensor):
    """Return "cuda", "cpu", or None for a tensor that torch's C++ code made for internal use."""
    return getattr(get_storage(tensor), "device_type", None)


def set_device_type(tensor, device_type):
    get_storage(tensor).device_type = device_type
    return tensor


def find_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in find_tensors(item)] if isinstance(value, list | tuple) else []


def synchronize(*_):
    if state.graph:
        raise RuntimeError("host synchronization during graph capture")
    frame = sys._getframe()
    while frame and (package := frame.f_globals["__name__"].split(".")[0]) not in ("dist_glue", "deepspeed"):
        frame = frame.f_back
    state.counts[f"synchronizations in {package if frame else 'other code'}"] += 1


def check_transfer(non_blocking):
    if state.graph:
        raise RuntimeError("copy between host and device during graph capture")
    if not non_blocking:
        synchronize()


class RecordedGraph:
    """Replays recorded operations on the same storages. As in a CUDA graph, no Python runs and scalars are fixed."""

    def __init__(self):
        self.calls, self.operation_count = [], 0
        self._created, self._overwritten = {}, {}

    def record(self, operator, args, kwargs):
        arguments = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        written = [arg.name for arg in operator._schema.arguments if arg.alias_info and arg.alias_info.is_write]
        for storage in map(get_storage, find_tensors([arguments.get(name) for name in written])):
            if id(storage) not in self._created and id(storage) not in self._overwritten:
                self._overwritten[id(storage)] = (storage, storage.clone())
        output = operator(*args, **kwargs)
        inputs = {id(get_storage(tensor)) for tensor in find_tensors(list(arguments.values()))}
        self._created |= {id(s): s for s in map(get_storage, find_tensors(output)) if id(s) not in inputs}
        if launches_kernel(operator) and torch.Tag.inplace_view not in operator.tags and state.computes_values:
            self.calls.append((operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, output))))
        return output

    @contextmanager
    def capture(self, *_, **__):
        """A real capture executes nothing, so its writes and its random draws are undone."""
        generator_state, operation_count = torch.get_rng_state(), state.counts["operations"]
        state.graph = self
        try:
            yield
        finally:
            state.graph = None
            with disable_modes():
                torch.set_rng_state(generator_state)
                for storage, contents in self._overwritten.values():
                    storage.copy_(contents)
            self._created, self._overwritten = {}, {}
            self.operation_count = state.counts["operations"] - operation_count
            state.counts["operations"] = operation_count

    def replay(self):
        state.counts["operations in graphs"] += self.operation_count
        with disable_modes(), torch.no_grad():
            for operator, args, kwargs, output in self.calls:
                result = operator(*args, **kwargs)
                for target, source in zip(tree_leaves(output), tree_leaves(result), strict=True):
                    if target is not None and target is not source:
                        target.copy_(source)


class OperationMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        tensors = find_tensors([*args, *kwargs.values()])
        device_types = {get_device_type(tensor) for tensor in tensors}
        if operator.namespace == "c10d":
            self._check_collective(name, args, device_types)
        elif "cuda" in device_types:
            self._check_operation(name, args, tensors, device_types)
        state.counts["operations"] += state.is_counting and launches_kernel(operator)
        with torch._C.DisableTorchFunction():
            output = state.graph.record(operator, args, kwargs) if state.graph else operator(*args, **kwargs)
            if name == "new_empty" and not state.computes_values:
                output.zero_()  # skipped replays leave it unwritten
        for tensor in find_tensors(output):
            if get_device_type(tensor) is None and device_types - {None}:
                set_device_type(tensor, "cuda" if "cuda" in device_types else "cpu")
        return output

    def _check_collective(self, name, args, device_types):
        group = dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))
        if state.graph:
            raise RuntimeError(f"{name} during graph capture")
        if group.group_name != state.control_group.group_name:
            state.counts["collectives"] += 1
            if "cpu" in device_types and name != "barrier":
                raise DeviceMismatchError(f"{name} has a host tensor, which NCCL rejects")

    def _check_operation(self, name, args, tensors, device_types):
        if name == "copy_" and "cpu" in device_types:
            check_transfer(non_blocking=len(args) > 2 and args[2])
        elif any(get_device_type(tensor) == "cpu" and tensor.dim() for tensor in tensors):
            raise DeviceMismatchError(f"{name} has tensors on both the host and the device")
        has_mask_index = name in ("index", "index_put_") and any(t.dtype == torch.bool for t in find_tensors(args[1]))
        if name in SYNCHRONIZING_OPERATIONS or has_mask_index:
            synchronize()


class FusedStub(torch.autograd.Function):
    """Counts as one operation in each pass, and has the kernel's memory layout but not its values."""

    @staticmethod
    def forward(ctx, is_attention, *tensors):
        ctx.is_attention, ctx.layouts = is_attention, [(tensor.shape, tensor.dtype) for tensor in tensors]
        state.counts["operations"] += 1
        return FusedStub.create_output(tensors[0], *ctx.layouts[0], is_attention)

    @staticmethod
    def backward(ctx, gradient):
        state.counts["operations"] += 1
        layouts = zip(ctx.layouts, ctx.needs_input_grad[1:], strict=True)
        return None, *(
            FusedStub.create_output(gradient, *layout, ctx.is_attention) if needed else None
            for layout, needed in layouts
        )

    @staticmethod
    def create_output(like, shape, dtype, is_attention):
        with disable_counting():
            if is_attention:  # [rows, length, heads, head_dim] in memory
                return like.new_zeros(shape[0], shape[2], shape[1], shape[3], dtype=dtype).transpose(1, 2)
            return like.new_zeros(shape, dtype=dtype)


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def move_tensor(tensor, device_type, non_blocking=False):
    if get_device_type(tensor) == device_type:
        return tensor
    check_transfer(non_blocking)
    return set_device_type(tensor.clone(), device_type)


class FunctionMode(TorchFunctionMode):
    """Translates the calls that name a device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), find_tensors(args)
        on_device = bool(tensors) and get_device_type(tensors[0]) == "cuda"
        if getattr(function, "__name__", "") == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if on_device and attribute in ("device", "is_cuda", "is_cpu"):
                return {"device": torch.device("cuda", state.device_index), "is_cuda": True, "is_cpu": False}[attribute]
        elif function is Tensor.to:
            return self._convert(args, kwargs)
        elif function is Tensor.cpu:
            return move_tensor(args[0], "cpu") if on_device else args[0]
        elif function is Tensor.pin_memory:
            return args[0]
        elif function is Tensor.numpy and on_device:
            raise DeviceMismatchError("numpy() of a tensor on the device")
        elif function is Tensor.tolist and on_device:
            synchronize()
        elif function is Tensor.backward:
            with self:  # a handler runs with its mode off, but backward passes query devices too
                return torch.autograd.graph._engine_run_backward(
                    args[:1],
                    (torch.ones_like(args[0]),),
                    False,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
        elif function in FUSED_FUNCTIONS and on_device and not state.computes_values:
            if function is F.dropout and not (kwargs["training"] and kwargs["p"]):
                return args[0]
            is_attention = function is F.scaled_dot_product_attention
            return FusedStub.apply(is_attention, *find_tensors([*args, *kwargs.values()]))
        elif function not in (torch.device, torch._C._nn._parse_to) and (
            kwargs.get("device") is not None or not tensors
        ):
            return self._create(function, args, kwargs)
        return function(*args, **kwargs)

    def _convert(self, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
        converted = args[0].to(dtype or args[0].dtype, copy=copy)
        if len(args) > 1 and isinstance(args[1], Tensor):
            device = get_device_type(args[1])
        if get_device_type(converted) is None:
            set_device_type(converted, "cpu")
        return (
            move_tensor(converted, "cuda" if is_cuda(device) else "cpu", non_blocking)
            if device is not None
            else converted
        )

    def _create(self, function, args, kwargs):
        kwargs.pop("pin_memory", None)
        device_type = "cuda" if kwargs.get("device") is not None and is_cuda(kwargs["device"]) else "cpu"
        if device_type == "cuda":
            kwargs["device"] = "cpu"
            if function in (torch.tensor, torch.as_tensor):
                check_transfer(non_blocking=False)
        output = function(*args, **kwargs)
        return set_device_type(output, device_type) if isinstance(output, Tensor) else output


class Stream:
    """Also the stub of `torch.cuda.Event`."""

    def __init__(self, *_, **__):
        self.synchronize = synchronize
        self.wait_stream = self.wait_event = self.wait = self.record = do_nothing
        self.query = lambda: True
        self.is_capturing = lambda: state.graph is not None


def do_nothing(*_, **__):
    return None


def set_device(device):
    state.device_index = device if isinstance(device, int) else torch.device(device).index


def _replace_cuda_module():
    no_op_names = ("empty_cache", "reset_peak_memory_stats", "manual_seed", "set_stream", "set_sync_debug_mode")
    memory_query_names = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
    replacements = {
        **dict.fromkeys((*no_op_names, "get_sync_debug_mode", "get_rng_state", "set_rng_state"), do_nothing),
        "get_per_process_memory_fraction": lambda *_: 1.0,
        "set_per_process_memory_fraction": do_nothing,
        **dict.fromkeys(memory_query_names, lambda *_: 2**30),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), Stream),
        **dict.fromkeys(("is_available", "is_bf16_supported"), lambda **_: True),
        "CUDAGraph": RecordedGraph,
        "graph": RecordedGraph.capture,
        "graph_pool_handle": lambda: (0, 1),
        "is_current_stream_capturing": lambda: state.graph is not None,
        "memory_snapshot": list,
        "memory_stats": lambda *_: {},
        "mem_get_info": lambda *_: (DEVICE_BYTES - 2**30, DEVICE_BYTES),
        "device_count": lambda: 8,
        "current_device": lambda: state.device_index,
        "set_device": set_device,
        "synchronize": synchronize,
        "stream": lambda _: nullcontext(),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=DEVICE_BYTES, major=9, minor=0),
        "get_device_capability": lambda *_: (9, 0),
        "get_device_name": lambda *_: "simulated GPU",
        "get_arch_list": lambda: ["sm_75", "sm_90"],
    }
    vars(torch.cuda).update(replacements)
    torch.accelerator.current_stream = Stream
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = Tensor.record_stream = do_nothing


def _redirect_autocast():
    autocast, is_enabled, get_dtype = torch.autocast, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast = lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)
    torch.is_autocast_enabled = lambda *_: is_enabled("cpu")
    torch.get_autocast_dtype = lambda _: get_dtype("cpu")


def _redirect_collectives():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def create_group(*args, **kwargs):
        group = new_group(*args, **kwargs)
        state.control_group = state.control_group or group  # the first, which is on gloo on a real GPU too
        return group

    dist.init_process_group = lambda _, **kwargs: init_process_group("gloo", **kwargs)
    dist.new_group, dist.get_backend = create_group, lambda *_: "nccl"


def install():
    """Call this before DeepSpeed is imported, and run jobs within `simulate`."""
    import peft  # noqa: F401  (these probe the real devices on import)
    import torch._dynamo  # noqa: F401
    from transformers import T5ForConditionalGeneration, T5Tokenizer  # noqa: F401

    os.environ.update(DS_ACCELERATOR="cuda", TORCHDYNAMO_DISABLE="1")
    _replace_cuda_module()
    _redirect_autocast()
    _redirect_collectives()


@contextmanager
def simulate():
    with FunctionMode(), OperationMode():
        yield
