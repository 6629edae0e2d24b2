"""The memory that each part of a file would take, worked out before it is built."""

import dataclasses
import io
import math
import zipfile
from typing import IO, Any

import numpy as np

from ltk_jax.constraints import DAG, Polyhedron

_ITEM = 64  # the bytes of a small Python object, with its place in a list
_JSON_GROWTH = 32  # what parsing can make of one byte


class TooLarge(Exception):
    """A file's claims have passed the limit."""


@dataclasses.dataclass
class Allowance:
    """The bytes that a file may still claim."""

    left: float

    def spend(self, size: int) -> None:
        self.left -= max(size, 0)
        if self.left < 0:
            raise TooLarge


def of_member(member: zipfile.ZipInfo, file_size: int) -> int:
    if member.compress_type == zipfile.ZIP_STORED:
        if not member.file_size == member.compress_size <= file_size:
            raise zipfile.BadZipFile(f"{member.filename} claims more bytes than the file holds")
        return member.file_size
    if member.compress_type != zipfile.ZIP_DEFLATED:  # `zipfile` unpacks others with no bound.
        raise zipfile.BadZipFile(f"{member.filename} has an unknown compression")
    return member.file_size * (_JSON_GROWTH if member.filename.endswith(".json") else 1)


def check_header(member: IO[bytes], size: int) -> None:
    """Refuse a member of `size` bytes in NumPy's format that holds less than its header says."""
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(member)[0] == 1 else npy.read_array_header_2_0
    )
    shape, _, dtype = read(member)
    claimed, held = math.prod(shape) * dtype.itemsize, size - member.tell()
    if claimed != held and not dtype.hasobject:  # `np.load` refuses objects, and says why.
        raise ValueError(f"an array claims {claimed:,} bytes, but holds {held:,}")
    member.seek(0)


def _of_sparse(layout: str, values: Any, coordinates: Any, shape: Any, blocksize: Any) -> int:
    """What a layout takes beyond its entries: a place for each row or column, or filled blocks."""
    rows, columns = (1, *map(int, shape))[-2:]
    match layout[:3]:
        case "csr" | "csc":
            return 8 * (rows if layout.startswith("csr") else columns)
        case "lil":
            return 2 * _ITEM * rows
        case "dia":
            return len(np.unique(np.subtract(*coordinates))) * columns * values.itemsize
        case "bsr":
            blocks = np.unique(np.transpose(coordinates) // blocksize, axis=0)
            return 8 * (rows + columns) + len(blocks) * math.prod(blocksize) * values.itemsize
    return 0


def of_value(tag: str, content: Any) -> int:
    """From the decoded content of a tag. An empty axis counts as 1, since it can be looped over."""
    match tag, content:
        case "numpy" | "scalar" | "jax", array:
            return math.prod(max(size, 1) for size in (*array.shape, array.itemsize))
        case "range", bounds:
            return 8 * len(range(*bounds))
        case "sparse", parts:
            return _of_sparse(*parts)
        case "polars", [_, stream]:
            import polars as pl

            table = pl.scan_ipc(io.BytesIO(stream))
            return table.select(pl.len()).collect().item() * len(table.collect_schema())
    return 0


def of_object(cls: type, state: dict[str, Any]) -> int:
    """For the classes whose constructors allocate by a number that they are given."""
    if cls is DAG:
        return _ITEM * int(np.max(state["edges"], initial=0))
    if cls is Polyhedron and hasattr(state["A"], "tocsr"):
        return 8 * state["A"].shape[0]
    return 0
