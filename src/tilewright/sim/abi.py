"""The structures of "core/launch.h", which documents them."""

from ctypes import POINTER, Structure, c_char_p, c_int64, c_uint64, c_void_p

RUNNING, FINISHED, FAULTED = range(3)


def _integers(names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names.split()]


class Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        *_integers("bytes element_bytes rank"),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("address", c_uint64),
        *_integers("is_constant"),
    )


class Allocation(Structure):
    _fields_ = (("name", c_char_p), *_integers("offset bytes line"))


class Map(Structure):
    _fields_ = (
        *_integers("tensor element_bytes rank swizzle im2col tf32"),
        *((name, c_int64 * 5) for name in ("sizes", "strides", "box")),
        *((name, c_int64 * 3) for name in ("lower", "upper", "steps")),
    )


class Launch(Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", POINTER(c_void_p)),
        ("tensors", POINTER(Tensor)),
        ("allocations", POINTER(Allocation)),
        *_integers("tensor_count allocation_count blocks threads cluster shared_bytes min_blocks dependent seed"),
    )


class Outcome(Structure):
    _fields_ = (*_integers("state line"), ("message", c_char_p), ("note", c_char_p), ("printed", c_char_p))
