"""The logit lens: the model's own head at every depth."""

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.runs import depth_points, recording

Outputs = Float[Tensor, "depth batch test_row output"]


@torch.no_grad()
def logit_lens(model: HookedTabularTransformer, table: Table | Inputs) -> Outputs:
    """What the head would output at each depth; `model.decode` turns it into the table's terms.

    Hooks attached to the model apply, those on the head once at each depth.
    """
    streams, layout = streams_for_head(model, table)
    return torch.stack([model.unembed.decode(stream, layout) for stream in streams])


def streams_for_head(
    model: HookedTabularTransformer, table: Table | Inputs
) -> tuple[list[Resid], Layout]:
    """The stream at each depth, at the positions that the head reads."""
    resid, layout = model.input_to_embed(table)
    with recording(depth_points(model), model.unembed.needs(layout)) as streams:
        model.run_blocks(resid, layout, range(model.cfg.n_layers))
    return list(streams.values()), layout
