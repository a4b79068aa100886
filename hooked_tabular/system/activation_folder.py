"""The folder format of collected activations: a `.npy` file for each hook, and a manifest."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from math import prod
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.system import checksums, labels
from hooked_tabular.system.formats import Format
from hooked_tabular.system.storage import remove_unfinished, replacing, writing

FORMAT = Format("hooked_tabular.activations", 2, "a collection's manifest", checked_since=2)
MANIFEST = "activations.json"
DTYPE = np.dtype("<f4")

Vectors = dict[str, Float[np.ndarray, "sample width"]]
"""By hook name."""


def write(
    folder: Path,
    index: pd.DataFrame,
    widths: Mapping[str, int],
    parts: Iterable[Vectors],
    model_hash: str,
) -> Vectors:
    """Store the parts as they come, and map the result. A failure leaves the folder as it was."""
    shapes = {name: (len(index), width) for name, width in widths.items()}
    manifest = {"model": model_hash, "names": list(shapes), "index": labels.frame_to_json(index)}
    _claim(folder, DTYPE.itemsize * sum(map(prod, shapes.values())))
    with ExitStack() as stack:
        files = {name: stack.enter_context(replacing(_file(folder, name))) for name in shapes}
        for name, path in files.items():
            header = {"descr": DTYPE.str, "fortran_order": False, "shape": shapes[name]}
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            for name, path in files.items():
                # Appended, because a write through a memory map kills the process on a full disk.
                with path.open("ab") as file:
                    file.write(np.ascontiguousarray(part[name], DTYPE).data)
        sums = {name: checksums.of_file(path) for name, path in files.items()}
        FORMAT.write_json(folder / MANIFEST, manifest | {"checksums": sums})
    return {name: np.load(_file(folder, name), "r") for name in shapes}


def read(folder: Path) -> tuple[Vectors, pd.DataFrame]:
    """The vectors as memory maps, and their index. Version 1 has shapes, but no checksums."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no finished collection: it has no {MANIFEST}.")
    manifest = FORMAT.read_json(folder / MANIFEST)
    try:
        first = manifest["format_version"] == 1
        index = (pd.DataFrame if first else labels.frame_from_json)(manifest["index"])
        sums = dict.fromkeys(manifest["names"]) if first else manifest["checksums"]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error!r}.") from None
    return {name: _mapped(_file(folder, name), len(index), sums[name]) for name in sums}, index


def _file(folder: Path, name: str) -> Path:
    return folder / f"{name}.npy"


def _claim(folder: Path, n_bytes: int) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("[!.]*")):
            raise InputError(f"{folder} is not empty. Choose another folder.")
        remove_unfinished(folder)
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise TooLargeError(
            f"This collection needs {n_bytes / 1e9:,.2f} GB, and {folder} has "
            f"{free / 1e9:,.2f} GB free."
        )


def _mapped(path: Path, n_samples: int, checksum: str | None) -> np.ndarray:
    try:
        vectors = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # a damaged header fails in many ways
        raise InputError(f"{path} is missing, damaged or cut short: {error}") from None
    if vectors.ndim != 2 or len(vectors) != n_samples or vectors.dtype != DTYPE:
        raise InputError(
            f"{path} is damaged: it holds {vectors.dtype} in shape {vectors.shape}, and the "
            f"collection has {n_samples:,} float32 vectors."
        )
    if checksum is not None and checksum != checksums.of_file(path):
        raise InputError(f"{path} is damaged: its content does not match its checksum.")
    return vectors
