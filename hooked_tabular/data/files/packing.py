"""Compressed files and archives."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import IO, Any

from hooked_tabular.data.limits import check_size, require_memory
from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError, some

TABLE_SUFFIXES = (".csv", ".tsv", ".arff", ".parquet", ".pq", ".xlsx", ".xls")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
STREAMS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d1AY", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
}
ZIP = b"PK\x03\x04"
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
MEMORY_PER_BYTE = 20
"""Peak bytes while reading, for each byte of text."""
BYTES_AT_ONCE = 2**24


def unpacked(content: bytes, member: str | None) -> tuple[bytes, list[str]]:
    """The table's own bytes, and a note on what held them. A workbook stays as it is."""
    try:
        for name, (start, opener) in STREAMS.items():
            if re.match(start, content):
                return _read_within_limits(opener(io.BytesIO(content))), [name]
        if content.startswith(ZIP):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                if not WORKBOOK_PARTS & {*archive.namelist()}:
                    name = _table_in(archive, member)
                    return _read_within_limits(archive.open(name)), [f"{name!r} in a zip archive"]
                check_size(
                    "The unpacked workbook", n_bytes=sum(f.file_size for f in archive.filelist)
                )
    except InputError:
        raise
    # RuntimeError is for a password, or for a method that Python lacks.
    except (
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(
            f"This is not a workbook or an archive that can be read ({error})."
        ) from None
    return content, []


def _table_in(archive: zipfile.ZipFile, member: str | None) -> str:
    """Archives also carry a description of the data, and what macOS adds."""
    names = [
        name
        for name in archive.namelist()
        if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
    ]
    tables = [name for name in names if name.lower().endswith((*TABLE_SUFFIXES, ".data"))] or names
    chosen = tables if member is None else [name for name in names if name == member]
    if len(chosen) != 1:
        raise InputError(
            f"The archive holds {some(tables)}. Name the table, as in "
            f"{option('member', (tables or ['data.csv'])[0])}."
        )
    return chosen[0]


def _read_within_limits(file: IO[bytes]) -> bytes:
    """A small file can unpack to any size, so the limits are checked on the way."""
    content = io.BytesIO()
    with file:
        while content.write(file.read(BYTES_AT_ONCE)):
            check_size("The unpacked file", n_bytes=content.tell())
            require_memory(MEMORY_PER_BYTE * content.tell(), "Reading the file")
    return content.getvalue()
