"""IR as bytes, to pass it between processes. `pickle.loads` reads them."""

import io
import pickle
from dataclasses import fields, is_dataclass
from typing import Any

from tilewright.ir.expr import _Interned


class Pickler(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        """Leaves out what is memoised, and has interned nodes made by their constructors, or as their classes say."""
        if isinstance(part, type) or not (is_dataclass(part) and hasattr(part, "__dict__")):
            return NotImplemented
        if type(part).__reduce__ is not object.__reduce__:
            return NotImplemented
        values = {each.name: getattr(part, each.name) for each in fields(part)}
        if isinstance(type(part), _Interned):
            return type(part), tuple(values.values())
        return object.__new__, (type(part),), values


def pickled(ir: object) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(ir)
    return stream.getvalue()
