"""The logit lens: the model's own head at every depth."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core import selection
from hooked_tabular.core.indices import Rows
from hooked_tabular.core.layout import WHOLE, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.tables import Tables, alone, by_name, over_tables

if TYPE_CHECKING:
    from distributed import Client

Outputs = Float[Tensor, "depth batch test_row output"]
Decode = Callable[[Unembed, list[Resid], Run], Outputs]


def logit_lens(
    model: HookedTabularTransformer,
    table: Tables,
    rows: Rows = "test",
    progress: bool = True,
    client: Client | None = None,
) -> Any:
    """What the head would output at each depth.

    Hooks attached to the model apply, those on the head once at each depth.

    Args:
        rows: The rows to decode. A context row is given its label, so reading it back there is no
            sign of a prediction. The head's hooks see the chosen rows as its test rows.
        client: A Dask client, whose workers share out the tables.

    Returns:
        For one table, a tensor `[depth, batch, row, output]`, which `model.decode` turns into the
        table's terms. For a list or dict of tables, an xarray that is decoded already:
        `probability` over (table, depth, row, label), or a regressor's `prediction`; and over
        (table, depth) the `score`, which is the mean of the default metric.
    """
    return read_tables(_decode, model, table, rows, progress, client)


def _decode(head: Unembed, streams: list[Resid], run: Run) -> Outputs:
    return torch.stack([head.decode(stream, run) for stream in streams])


def read_tables(
    decode: Decode,
    model: HookedTabularTransformer,
    tables: Any,
    rows: Rows,
    progress: bool,
    client: Client | None,
) -> Outputs | xr.Dataset:
    if named := by_name(tables):
        return over_tables(partial(_labelled, decode, rows), model, named, client, progress)
    return alone(partial(_outputs, decode, rows), model, model.encode(tables), client)


@torch.no_grad()
def _outputs(
    decode: Decode, rows: Rows, model: HookedTabularTransformer, inputs: Inputs
) -> Outputs:
    return decode(model.unembed, *streams_for_head(model, inputs, rows))


def _labelled(
    decode: Decode, rows: Rows, model: HookedTabularTransformer, inputs: Inputs
) -> xr.Dataset:
    outputs, layout = _outputs(decode, rows, model, inputs), model.layouts(inputs)["blocks"]
    places, decoded = layout.row_indices(rows), model.decode(outputs, inputs)[:, 0].cpu().numpy()
    coords = {"depth": range(len(outputs)), "row": selection.row_ids(layout, places.numpy())}
    name = "prediction"
    if model.cfg.task == "classification":
        name, coords["label"] = "probability", inputs.original_labels(inputs.classes[0])
    result = xr.Dataset({name: (list(coords), decoded)}, coords)
    if (labels := metrics.labels_at(inputs, layout, places)) is not None:
        x = torch.cat([inputs.x[:, : inputs.n_context], inputs.x[:, places - layout.n_thinking]], 1)
        score = metrics.scorer(model, replace(inputs, x=x, y_test=labels, row_ids=None))
        result["score"] = "depth", [score(output).mean().item() for output in outputs]
    return result


def streams_for_head(
    model: HookedTabularTransformer, inputs: Inputs, rows: Rows = "test"
) -> tuple[list[Resid], Run]:
    """The stream at each depth, with the chosen rows as its test rows, and a run for the head.

    Only the positions that the head reads are kept.
    """
    inputs, run = model.start(inputs)
    layout, places = run.layout, run.layout.row_indices(rows)
    chosen = torch.cat([torch.arange(layout.n_keys), places])
    ids = layout.row_labels[chosen[layout.n_thinking :].numpy()]
    for_head = run.at(replace(layout, n_test=len(places), row_ids=ids))
    crop, streams = model.unembed.needs(for_head), []

    def keep(before: Tensor, after: Tensor, point: object) -> None:
        streams.append(after[:, :, crop.tokens][:, chosen[crop.rows]])

    recorded = run.with_recorder(model.depths(), keep)
    read = model.unembed.hook_in.nbytes(for_head.layout, model.dtype)
    read = read if crop == WHOLE else read // layout.n_tokens
    outputs = 2 * model.unembed.hook_out.nbytes(for_head.layout, torch.float32)
    held = (len(model.blocks) + 1) * (read + outputs)
    model.require_memory(model.layouts(inputs), False, recorded, held, "This lens's run")
    model.advance(model.embedded(inputs, run), recorded, range(len(model.blocks)))
    return streams, for_head
