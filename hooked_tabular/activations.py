"""Collecting activations over many tables, as input for probes and sparse autoencoders."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from hooked_tabular.core import names
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.core.layout import Layout
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.tables import Tables, each, encode_all
from hooked_tabular.system import activation_folder
from hooked_tabular.system.activation_folder import Vectors

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["Activations", "collect", "encode_all"]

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


def collect(
    model: HookedTabularTransformer,
    tables: Tables,
    sites: names.NamesFilter | None = None,
    rows: Rows = "test",
    tokens: Tokens = "label",
    folder: str | Path | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> Activations:
    """Run each table, and keep the chosen rows and tokens of some activations of one stage.

    Args:
        sites: Hook names, such as "mlp.hook_post" for that of every layer. By default
            the stream at each depth.
        folder: An empty folder that receives each table's vectors as they are made.
        client: A Dask client, whose workers share out the tables.
    """
    encoded = encode_all(model, tables)
    known = model.points
    points = [known[n] for n in (model.depths() if sites is None else names.select(sites, known))]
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

    work = partial(_vectors, widths, rows, tokens)
    parts = (vectors for _, vectors in each(work, model, encoded, client, progress))
    if folder is None and 4 * len(index) * sum(widths.values()) <= MOST_IN_MEMORY:
        return Activations(_joined(parts, len(index), widths), index)
    temporary = TemporaryDirectory(prefix="activations-") if folder is None else None
    path = Path(temporary.name if temporary else str(folder))
    values = activation_folder.write(path, index, widths, parts, model.weights_hash())
    return Activations(values, index, temporary)


@torch.no_grad()
def _vectors(
    widths: Mapping[str, int],
    rows: Rows,
    tokens: Tokens,
    model: HookedTabularTransformer,
    inputs: Inputs,
) -> Vectors:
    _, cache = model.run_with_cache(inputs, list(widths), rows, tokens, "cpu", dtype=torch.float32)
    return {name: cache[name].reshape(-1, width).numpy() for name, width in widths.items()}


def _index(
    name: Hashable, inputs: Inputs, layout: Layout, rows: Rows, tokens: Tokens
) -> pd.DataFrame:
    labels = [*[None] * layout.n_thinking, *inputs.original_labels(inputs.y_context[0])]
    labels += (
        [None] * inputs.n_test
        if inputs.y_test is None
        else [*inputs.original_labels(inputs.y_test[0])]
    )
    roles = [role for role, span in layout.row_roles.items() for _ in range(span.start, span.stop)]
    by_row = pd.DataFrame(
        {"table": [name] * layout.n_rows, "row": layout.row_labels, "role": roles, "label": labels},
        dtype=object,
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
