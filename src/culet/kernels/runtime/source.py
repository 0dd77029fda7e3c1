"""Assembles a kernel's source and packs its arguments, in the layout parsed from its `struct Args`."""

import functools
import re
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from culet.kernels.runtime.gpu import Argument, Kernel, TensorMap, Words

SOURCE_FOLDER = Path(__file__).parent.parent

_SCALAR_FORMATS = {"int": "i", "float": "f", "u64": "Q", "TensorMap": "128s", "Prefetch": "72s", "Update": "0P40s"}
_SCALAR_FORMATS["PagePrefetch"] = "0P64s"
_POINTEE_DTYPES = {"bf16": torch.bfloat16, "float": torch.float32, "int": torch.int32, "Row": torch.int32}
_FIELD = re.compile(r"^\s*(?:const )?(\w+)(\*?) (\w+);", re.MULTILINE)
_INCLUDE = re.compile(r"^#include <(.+)>", re.MULTILINE)


@functools.cache
def read_source(file_name: str) -> str:
    """Takes a header's path under `kernels`, or a kernel's bare file name."""
    return next(SOURCE_FOLDER.rglob(file_name)).read_text(encoding="utf-8")


def program_text(kernel: Kernel) -> str:
    """The kernel's source, preceded by the constants that specialize it."""
    threads = ("THREADS", kernel.threads), ("BLOCK_THREADS", kernel.threads + kernel.extra_threads)
    constants = (*threads, ("SHARED_BYTES", kernel.shared_bytes), *kernel.constants)
    preamble = "".join(_definition(name, value) for name, value in constants)
    return f'{preamble}#line 1 "{kernel.name}.cu"\n{read_source(f"{kernel.name}.cu")}'


def _definition(name: str, value: int) -> str:
    if not isinstance(value, Words):
        return f"constexpr int {name} = {value};\n"
    words = [f"{word}u" for (word,) in struct.iter_unpack("<I", value.data)]
    table = f"alignas(128) __device__ const unsigned {name}_WORDS[] = {{{', '.join(words)}}};\n"
    return _definition(name, len(words)) + (table if words else f"constexpr const unsigned* {name}_WORDS = nullptr;\n")


@functools.cache
def _signature(name: str) -> tuple[dict[str, torch.dtype | None], list[bytes | int], struct.Struct]:
    """Each field's pointee dtype, if that is fixed; the fields' defaults; and the struct's layout."""
    own = read_source(f"{name}.cu")
    text = "".join([own, *map(read_source, _INCLUDE.findall(own))])  # Kernels with the same Args keep it in a header.
    body = _struct_body(text, "Args")
    fields = _FIELD.findall(body)
    dtypes = {field: _POINTEE_DTYPES.get(kind) if star else None for kind, star, field in fields}
    formats = ["P" if star else _SCALAR_FORMATS[kind] for kind, star, _ in fields]
    layout = "".join(formats)
    blanks: list[bytes | int] = [b"" if form.endswith("s") else 0 for form in formats]
    alignment = 64 if "TensorMap" in body else 8  # Maps come first, so only the struct's end needs padding.
    return dtypes, blanks, struct.Struct(f"{layout}{-struct.calcsize(layout) % alignment}x")


def _struct_body(text: str, name: str) -> str:
    """The fields of its base, if it has one, and then its own."""
    ((base, body),) = re.findall(rf"^struct {name}(?: : (\w+))? \{{(.*?)^\}};", text, re.MULTILINE | re.DOTALL)
    return (_struct_body(text, base) if base else "") + str(body)


def _plain_map(matrix: TensorMap) -> bytes:
    return struct.pack("6Q", *matrix)


def pack_arguments(
    name: str, arguments: Mapping[str, Argument], encode_map: Callable[[TensorMap], bytes] = _plain_map
) -> bytes:
    dtypes, blanks, layout = _signature(name)
    assert arguments.keys() <= dtypes.keys(), f"{name} has no argument {arguments.keys() - dtypes.keys()}"
    values = []
    for (field, dtype), blank in zip(dtypes.items(), blanks, strict=True):
        value = arguments.get(field)
        if isinstance(value, Tensor):
            assert dtype in (None, value.dtype), f"{name} takes {field} as {dtype}, not {value.dtype}"
            value = value.data_ptr()
        values.append(encode_map(value) if isinstance(value, TensorMap) else value or blank)
    return layout.pack(*values)
