"""Calls an exported library through ctypes, as a C program would."""

import ctypes
import enum
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path

import torch

Status = enum.IntEnum(
    "Status",
    "OK INVALID_ARGUMENT INVALID_WEIGHTS NO_DRIVER WRONG_DEVICE OUT_OF_MEMORY KERNEL_FAULT DRIVER_ERROR",
    start=0,
)
CPU, CUDA = 1, 2


class DLDataType(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int), ("device_id", c_int32), ("ndim", c_int32), ("dtype", DLDataType),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


class Axis(Structure):
    _fields_ = (("name", c_char_p), ("min", c_int64), ("max", c_int64), ("step", c_int64))


class Info(Structure):
    _fields_ = (
        ("name", c_char_p), ("dtype", DLDataType), ("ndim", c_int32), ("axes", POINTER(Axis)), ("is_updated", c_int32)
    )  # fmt: skip

    @property
    def ranges(self):
        return [(x.name.decode(), x.min, x.max, x.step) for x in self.axes[: self.ndim]]


class Signature(Structure):
    _fields_ = (
        ("version", c_int32), ("device_type", c_int), ("target", c_char_p), ("counts", c_size_t * 3),
        ("infos", POINTER(Info) * 3),
    )  # fmt: skip


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{Status(status).name}: {message}")


def dl_tensor(tensor, **fields):
    """PyTorch's own description of it, but for `fields`."""
    capsule, pointer_of = torch.utils.dlpack.to_dlpack(tensor), ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype, pointer_of.argtypes = POINTER(DLTensor), (ctypes.py_object, c_char_p)
    found = DLTensor.from_buffer_copy(pointer_of(capsule, b"dltensor").contents)
    for name, value in ({"shape": tuple(tensor.shape), "strides": tensor.stride()} | fields).items():
        setattr(found, name, (c_int64 * len(value))(*value) if isinstance(value, tuple) else value)
    return found


DTYPES = {
    bytes(dl_tensor(torch.empty(1, dtype=dtype)).dtype): dtype
    for dtype in (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64)
}


class Library:
    """With a model and a context, unless `loads` is false. `claim` has fields for every DLTensor that it is given."""

    def __init__(self, folder, name=None, *, binary=None, loads=True, **claim):
        self.folder, self.name, self.claim = Path(folder), name or Path(folder).name, claim
        self.weights_path = self.folder / f"{self.name}.safetensors"
        self._binary = ctypes.CDLL(binary or self.folder / f"lib{self.name}.so")
        self.call("describe", byref(pointer := POINTER(Signature)()))
        self.signature = signature = pointer.contents
        self.inputs, self.outputs, self.weights = (
            {info.name.decode(): info for info in infos[:count]}
            for infos, count in zip(signature.infos, signature.counts, strict=True)
        )
        if loads:
            self.model = self.load()
            self.context = self.new_context()

    def call(self, function, *arguments):
        status = self._binary[f"{self.name}_{function}"](*arguments)
        message = ctypes.CFUNCTYPE(c_char_p)((f"{self.name}_last_error", self._binary))().decode(errors="replace")
        assert bool(status) == bool(message)
        if status:
            raise Failure(status, message)

    def load(self, path=None, device=0, version=1):
        self.call("load", version, bytes(path or self.weights_path), device, byref(model := c_void_p()))
        return model

    def new_context(self, threads=2):
        self.call("create_context", self.model, threads, byref(context := c_void_p()))
        return context

    def close(self):
        self.call("free", self.model)
        self.call("free_context", self.context)

    def _array(self, tensors):
        described = [x if isinstance(x, DLTensor) else dl_tensor(x, **self.claim) for x in tensors]
        return (DLTensor * len(described))(*described), c_size_t(len(described))

    def prepare(self, *inputs, device="cpu"):
        """New outputs for these inputs, and the bytes of the workspace."""
        blanks = [DLTensor(shape=(c_int64 * x.ndim)(), strides=(c_int64 * x.ndim)()) for x in self.outputs.values()]
        outputs, size = self._array(blanks), c_size_t()
        self.call("output_shapes", self.model, *self._array(inputs), *outputs, byref(size))
        layouts = ((x.shape[: x.ndim], x.strides[: x.ndim], DTYPES[bytes(x.dtype)]) for x in outputs[0])
        return [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in layouts], size.value

    def run(self, inputs, outputs, *, context=None, workspace=None, stream=0):
        room = (
            (None, c_size_t(0)) if workspace is None else (c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes))
        )
        self.call("run", context or self.context, *self._array(inputs), *self._array(outputs), *room, c_void_p(stream))
        return outputs

    def __call__(self, *inputs, **options):
        return self.run(inputs, self.prepare(*inputs, device=inputs[0].device)[0], **options)

    def set_weight(self, name, value):
        self.call(
            "set_weight", self.model, name.encode(), byref(value if isinstance(value, DLTensor) else dl_tensor(value))
        )
