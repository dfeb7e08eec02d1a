"""The codecs from which the schema is built: each converts a value to and from strict JSON.

Malformed content raises the first error that it causes. Only types that a codec names are built.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT, _WRITE_BYTES = 16, 1 << 24


class ArrayStore:
    """The bytes of a file's arrays, which its JSON refers to. `stored` is the buffer to read."""

    def __init__(self, stored_bytes: Any = b"") -> None:
        self.stored, self.size = stored_bytes, 0
        self._written: list[Any] = []

    def add_array(self, value: Any) -> list[Any]:
        """Add an array, without copying it. Return its type, shape and offset."""
        array, padding = np.asarray(value), np.zeros(-self.size % _ALIGNMENT, np.uint8)
        offset = self.size + padding.size
        self._written += [padding, array]
        self.size = offset + array.nbytes
        return [array.dtype.newbyteorder("<").str, list(array.shape), offset]

    def iterate_bytes(self) -> Iterator[bytes]:
        """Yield the arrays that were added, little-endian and in C order, in bounded pieces."""
        for array in self._written:
            dtype, chunk_length = (
                array.dtype.newbyteorder("<"),
                _WRITE_BYTES // (array.itemsize or 1),
            )
            flat_array = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for start in range(0, array.size, chunk_length):
                yield flat_array[start : start + chunk_length].astype(dtype, copy=False).tobytes()

    def to_bytes(self) -> bytearray:
        """Return the concatenated bytes of the arrays that were added."""
        return bytearray().join(self.iterate_bytes())

    def read_array(self, location: list[Any], kinds: str = "biufc") -> Any:
        """Invert `add_array`, for a dtype of these `kinds`. The result may share `stored`."""
        code, shape, offset = location
        dtype = np.dtype(code)
        if dtype.kind not in kinds or min(shape, default=0) < 0:
            raise ValueError(f"an array has the type {code!r} and the shape {shape}")
        array = np.frombuffer(self.stored, dtype, math.prod(shape), offset)
        self.size += array.nbytes
        if self.size > len(self.stored):  # Otherwise a small file could exhaust the memory.
            raise ValueError("its arrays overlap")
        return np.require(array.reshape(shape), dtype.newbyteorder("="), ["ALIGNED", "WRITEABLE"])


class Codec(NamedTuple):
    """The functions that write one type of value to JSON, and read it back."""

    write: Callable[[Any, ArrayStore], Any]
    read: Callable[[Any, ArrayStore], Any]


def _create_scalar_codec(value_type: type) -> Codec:
    def read_scalar(content: Any, _: ArrayStore) -> Any:
        if type(content) is not value_type:
            raise TypeError(f"{content!r:.20} is not of type {value_type.__name__}")
        return content

    return Codec(lambda value, _: value_type(value), read_scalar)


TEXT, INTEGER, BOOLEAN = (
    _create_scalar_codec(str),
    _create_scalar_codec(int),
    _create_scalar_codec(bool),
)
NUMBER = Codec(
    lambda value, _: float(value) if math.isfinite(value) else str(float(value)),
    lambda content, _: float(content),
)
ARRAY = Codec(
    lambda value, arrays: arrays.add_array(value),
    lambda content, arrays: arrays.read_array(content),
)


def create_optional_codec(codec: Codec) -> Codec:
    """Return a codec for None or a value of `codec`."""
    return Codec(
        lambda value, arrays: None if value is None else codec.write(value, arrays),
        lambda content, arrays: None if content is None else codec.read(content, arrays),
    )


def create_sequence_codec(codec: Codec, container_type: type = tuple) -> Codec:
    """Return a codec for a list of values of `codec`, which is read as a `container_type`."""
    return Codec(
        lambda values, arrays: [codec.write(value, arrays) for value in values],
        lambda content, arrays: container_type([codec.read(item, arrays) for item in content]),
    )


def create_mapping_codec(codec: Codec) -> Codec:
    """Return a codec for a dict with arbitrary string keys and values of `codec`."""
    return Codec(
        lambda values, arrays: {name: codec.write(item, arrays) for name, item in values.items()},
        lambda content, arrays: {name: codec.read(item, arrays) for name, item in content.items()},
    )


def create_struct_codec(constructor: Callable[..., Any], /, **codecs: Codec) -> Codec:
    """Return a codec for the attributes named in `codecs`. A missing field gets its default."""
    return Codec(
        lambda value, arrays: {
            name: codec.write(getattr(value, name), arrays) for name, codec in codecs.items()
        },
        lambda content, arrays: constructor(
            **{name: codecs[name].read(item, arrays) for name, item in content.items()}
        ),
    )


@dataclass(frozen=True)
class CodePlaceholder:
    """A placeholder for a function, or an object that holds one, which files never store."""

    name: str


def create_setting_codec(**tagged_types: type) -> Codec:
    """Return a codec for any option value. Writing Python code raises TypeError.

    Lists and finite scalars are stored directly. Any other value is stored as {tag: content}, and
    `tagged_types` adds the tags of some dataclasses.
    """
    tags = {value_type: tag for tag, value_type in tagged_types.items()}

    def write_value(value: Any, arrays: ArrayStore) -> Any:
        def write_items(items: Mapping[str, Any]) -> dict[str, Any]:
            return {name: write_value(item, arrays) for name, item in items.items()}

        if isinstance(value, str) or value is None or type(value) in (bool, int):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) in tags:
            return {tags[type(value)]: write_items(get_fields(value))}
        if isinstance(value, list):
            return [write_value(item, arrays) for item in value]
        if isinstance(value, slice):
            return {"slice": write_value([value.start, value.stop, value.step], arrays)}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": write_items(value)}
        if hasattr(value, "__array__"):
            if np.asarray(value).dtype.kind not in "biufc":  # Such as names in a pandas Index.
                return write_value(np.asarray(value).tolist(), arrays)
            return {"scalar" if isinstance(value, np.generic) else "array": arrays.add_array(value)}
        if isinstance(value, Real):
            return write_value(int(value) if isinstance(value, Integral) else float(value), arrays)
        if isinstance(value, Sequence | Set):
            return {"tuple": write_value(list(value), arrays)}
        raise TypeError(f"a {type(value).__name__} cannot be stored")

    def read_value(content: Any, arrays: ArrayStore) -> Any:
        if isinstance(content, list):
            return [read_value(item, arrays) for item in content]
        if not isinstance(content, dict):
            return content
        ((tag, payload),) = content.items()
        if tag == "float":
            return float(payload)
        if tag == "tuple":
            return tuple(read_value(payload, arrays))
        if tag == "slice":
            return slice(*read_value(payload, arrays))
        if tag in ("array", "scalar"):
            return arrays.read_array(payload) if tag == "array" else arrays.read_array(payload)[()]
        field_values = {name: read_value(item, arrays) for name, item in payload.items()}
        return field_values if tag == "dict" else tagged_types[tag](**field_values)

    return Codec(write_value, read_value)


def get_fields(value: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `value`, by name."""
    return {field.name: getattr(value, field.name) for field in fields(value)}


def copy_as_stored(value: Any, codec: Codec) -> Any:
    """Return `value` after a round trip through `codec`, or a `CodePlaceholder` if it is code."""
    try:
        content = codec.write(value, arrays := ArrayStore())
    except TypeError:
        return CodePlaceholder(getattr(value, "__name__", type(value).__name__))
    return codec.read(content, ArrayStore(arrays.to_bytes()))


def is_equal(first_value: Any, second_value: Any) -> bool:
    """Return whether two stored values are equal, treating lists, tuples and arrays alike."""
    if is_dataclass(first_value) or is_dataclass(second_value):
        return type(first_value) is type(second_value) and is_equal(
            get_fields(first_value), get_fields(second_value)
        )
    if isinstance(first_value, Mapping) and isinstance(second_value, Mapping):
        return first_value.keys() == second_value.keys() and all(
            is_equal(first_value[key], second_value[key]) for key in first_value
        )
    first_value, second_value = (
        value.tolist() if hasattr(value, "tolist") else value
        for value in (first_value, second_value)
    )
    if isinstance(first_value, list | tuple | range) and isinstance(
        second_value, list | tuple | range
    ):
        return len(first_value) == len(second_value) and all(
            map(is_equal, first_value, second_value, strict=True)
        )
    return bool(
        first_value == second_value or (first_value != first_value and second_value != second_value)
    )
