"""Collecting activations over many tables, as input for probes and sparse autoencoders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from hooked_tabular import activation_folder
from hooked_tabular.activation_folder import Vectors
from hooked_tabular.core.layout import Layout, Rows, Tokens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, naming
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.runs import depth_points, find_points, progress_bar

Tables = Table | Inputs | Iterable[Table | Inputs] | Mapping[str, Table | Inputs]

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
        """Open a folder that `collect` finished. Each file is read once, to check it."""
        return cls(*activation_folder.read(Path(folder)))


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
    first = next(iter(layouts.values()))
    widths = {point.name: prod(point.shape(first)[3:]) for point in points}

    def parts() -> Iterator[Vectors]:
        with progress_bar(len(encoded), "tables", progress) as bar:
            for inputs, part in zip(encoded.values(), indices, strict=True):
                _, cache = model.run_with_cache(
                    inputs, list(widths), rows, tokens, "cpu", dtype=torch.float32
                )
                yield {name: cache[name].reshape(len(part), -1).numpy() for name in widths}
                bar.update()

    if folder is None and 4 * len(index) * sum(widths.values()) <= MOST_IN_MEMORY:
        return Activations(_joined(parts(), len(index), widths), index)
    temporary = TemporaryDirectory(prefix="activations-") if folder is None else None
    path = Path(temporary.name if temporary else str(folder))
    values = activation_folder.write(path, index, widths, parts(), model.weights_hash())
    return Activations(values, index, temporary)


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


def _joined(parts: Iterable[Vectors], n_samples: int, widths: Mapping[str, int]) -> Vectors:
    values = {name: np.empty((n_samples, width), np.float32) for name, width in widths.items()}
    start = 0
    for part in parts:
        for name, vectors in part.items():
            values[name][start : start + len(vectors)] = vectors
        start += len(vectors)
    return values
