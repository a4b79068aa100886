"""Collecting activations over many tables, as input for probes and sparse autoencoders."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout, Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, TooLargeError, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.runs import depth_points, find_points, progress_bar
from hooked_tabular.system.storage import replacing

Tables = Table | Inputs | Iterable[Table | Inputs] | Mapping[str, Table | Inputs]

FORMAT = {"format": "hooked_tabular.activations", "format_version": 1}
MANIFEST = "activations.json"
MOST_IN_MEMORY = 2**30
"""Bytes. A larger collection without a folder goes to a temporary one."""


@dataclass
class Activations:
    """One float32 vector per hook, table, row and token."""

    values: dict[str, Float[np.ndarray, "sample width"]]
    """By hook name; a head axis is part of the width. On disk, these are memory maps."""
    index: pd.DataFrame
    """For each sample: table, row (its id), role, label, and token (its columns)."""
    _temporary: TemporaryDirectory[str] | None = field(default=None, repr=False)

    def __getitem__(self, name: str) -> Float[np.ndarray, "sample width"]:
        return self.values[name]

    @classmethod
    def load(cls, folder: str | Path) -> Activations:
        """Open a folder that `collect` finished."""
        try:
            manifest = json.loads((Path(folder) / MANIFEST).read_bytes())
            if not FORMAT.items() <= manifest.items():
                raise ValueError(f"its format is not {FORMAT}")
            values = {
                name: np.load(Path(folder) / f"{name}.npy", "r") for name in manifest["names"]
            }
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} holds no finished collection: {error}") from None
        return cls(values, pd.DataFrame(manifest["index"]))


def encode_all(model: HookedTabularTransformer, tables: Tables) -> dict[str | int, Inputs]:
    """The tables encoded, under their keys or their places in the list."""
    if isinstance(tables, Table | Inputs):
        tables = [tables]
    named = tables.items() if isinstance(tables, Mapping) else enumerate(tables)
    encoded: dict[str | int, Inputs] = {}
    for name, table in named:
        with naming(f"Table {name!r}"):
            encoded[name] = model.encode(table).single()
    if not encoded:
        raise InputError("Expected one or more tables.")
    return encoded


@torch.no_grad()
def collect(
    model: HookedTabularTransformer,
    tables: Tables,
    sites: str | Iterable[str] | None = None,
    rows: Rows = "test",
    tokens: Tokens = "label",
    folder: str | Path | None = None,
    progress: bool = True,
) -> Activations:
    """Run each table, and keep the chosen rows and tokens of some activations of one stage.

    Args:
        sites: Full hook names, or names without their layer such as "mlp.hook_post". By default
            the stream at each depth.
        folder: An empty folder that receives each table's vectors as they are made.
    """
    encoded = encode_all(model, tables)
    sites = [sites] if isinstance(sites, str) else sites
    points = (
        depth_points(model) if sites is None else [p for s in sites for p in find_points(model, s)]
    )
    if len({point.stage for point in points}) != 1:
        raise InputError("Collect one or more sites, all from the same stage.")
    for point in points:
        if point.axes[:3] != ("batch", "row", "token"):
            raise InputError(
                f"{point.name!r} is [{', '.join(point.axes)}], not vectors by row and token."
            )
    layouts = {name: model.layouts(inputs)[points[0].stage] for name, inputs in encoded.items()}
    indices = [
        _index(name, encoded[name], layout, rows, tokens) for name, layout in layouts.items()
    ]
    index = pd.concat(indices, ignore_index=True)
    result, path = _allocate(points, next(iter(layouts.values())), index, folder)

    start = 0
    with progress_bar(len(encoded), "tables", progress) as bar:
        for inputs, part in zip(encoded.values(), indices, strict=True):
            _, cache = model.run_with_cache(
                inputs, list(result.values), rows, tokens, "cpu", dtype=torch.float32
            )
            for name, array in result.values.items():
                array[start : start + len(part)] = cache[name].reshape(len(part), -1).numpy()
            start += len(part)
            bar.update()
    if path is not None:
        for array in result.values.values():
            array.flush()  # type: ignore[attr-defined]
        manifest = {
            "model": model.weights_hash(),
            "names": list(result.values),
            "index": index.to_dict("list"),
        }
        with replacing(path / MANIFEST) as unfinished:  # last, so that it marks a finished folder
            unfinished.write_text(json.dumps(FORMAT | manifest, default=str))
    return result


def _index(
    name: str | int, inputs: Inputs, layout: Layout, rows: Rows, tokens: Tokens
) -> pd.DataFrame:
    labels = [*[None] * layout.n_thinking, *inputs.original_labels(inputs.y_context[0])]
    labels += (
        [None] * inputs.n_test
        if inputs.y_test is None
        else [*inputs.original_labels(inputs.y_test[0])]
    )
    roles = [role for role, span in layout.row_roles.items() for _ in range(span.start, span.stop)]
    by_row = pd.DataFrame(
        {"table": name, "row": layout.row_labels, "role": roles, "label": labels}, dtype=object
    )
    by_token = pd.DataFrame({"token": layout.token_labels}).iloc[
        layout.token_indices(tokens).tolist()
    ]
    chosen = by_row.iloc[layout.row_indices(rows).tolist()].infer_objects()
    return chosen.merge(by_token, how="cross")


def _allocate(
    points: list[HookPoint], layout: Layout, index: pd.DataFrame, folder: str | Path | None
) -> tuple[Activations, Path | None]:
    shapes = {point.name: (len(index), prod(point.shape(layout)[3:])) for point in points}
    size = 4 * sum(map(prod, shapes.values()))
    if folder is None and size <= MOST_IN_MEMORY:
        return Activations(
            {n: np.empty(shape, np.float32) for n, shape in shapes.items()}, index
        ), None
    temporary = None if folder is not None else TemporaryDirectory(prefix="activations-")
    path = Path(temporary.name if temporary else str(folder))
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise InputError(f"{path} is not empty. Choose another folder.")
    if size > (free := shutil.disk_usage(path).free):
        raise TooLargeError(
            f"This collection needs {size / 1e9:,.2f} GB, and {path} has {free / 1e9:,.2f} GB free."
        )
    maps = {
        n: np.lib.format.open_memmap(path / f"{n}.npy", "w+", np.float32, shape)
        for n, shape in shapes.items()
    }
    return Activations(dict(maps), index, temporary), path
