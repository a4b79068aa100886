"""Path patching: a sender's effect through one receiver, with everything between held still."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from hooked_tabular import metrics
from hooked_tabular.core import names
from hooked_tabular.core.indices import Indices, Rows, Tokens
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.request import Corrupt, Direction, Request, Sides, find_sites
from hooked_tabular.sweeps import Path, Where
from hooked_tabular.sweeps.slices import check_by

if TYPE_CHECKING:
    from distributed import Client


OUTPUTS = ("unembed.hook_in", "unembed.hook_out")
"""The output depends on nothing but one of these, so for the whole of it one run is enough."""


def path_patch(
    model: HookedTabularTransformer,
    clean: Sides,
    corrupt: Corrupt,
    sender: names.NamesFilter,
    receiver: names.Name = "unembed.hook_in",
    by: str | Sequence[str] = "layer",
    receiver_head: Indices | None = None,
    metric: metrics.Metric | None = None,
    reduce: metrics.Reduce = "mean",
    rows: Rows = None,
    tokens: Tokens = None,
    direction: Direction = "restore",
    recovery: bool = False,
    layers: Iterable[int] | None = None,
    progress: bool = True,
    receiver_rows: Rows = None,
    receiver_tokens: Tokens = None,
    client: Client | None = None,
) -> xr.DataArray:
    """Patch each slice of the sender, and let only the receiver see it.

    The sender comes from `clean`. The sublayers in between keep their `corrupt` outputs, while the
    norms run. The receiver's value is recorded, and `corrupt` is rerun with only that replaced.

    Args:
        sender: A site in `blocks` or in `embed`, such as "sample_attn.hook_z" or
            "embed.hook_features", or a list of them. Layers that do not come before the receiver
            are left out of the result. Stages in front of `blocks` count as part of the embedding,
            and are not held still.
        receiver: A full hook name in `blocks`, such as "blocks.7.sample_attn.hook_q" or
            "blocks.7.mlp.hook_in", or "unembed.hook_in" for the output.
        receiver_head: Replace only these heads of the receiver.
        receiver_rows: Replace only these of its rows.
        receiver_tokens: Replace only these of its tokens.

    The other arguments and the result are as in `activation_patch`; `rows` and `tokens` confine
    the sender.
    """
    target, place = names.resolve(receiver, model.points), model.running_order().index
    senders = {}
    for site, full in find_sites(model, sender, layers).items():
        if not full[0].startswith(("blocks.", "embed.")) or not target.startswith(
            ("blocks.", "unembed.")
        ):
            raise InputError(
                f"A path runs from the embedding or within blocks, and on to unembed; not from "
                f"{site!r} to {receiver!r}."
            )
        if earlier := [name for name in full if place(name) < place(target)]:
            senders[site] = earlier
    if not senders:
        raise InputError(
            f"There is no path: the receiver {target!r} does not come after the sender {sender!r}."
        )
    part = Where(receiver_rows, receiver_tokens, receiver_head)
    path = Path("sublayers", {} if target in OUTPUTS and not part.dimensions else {target: part})
    options = check_by(by), Where(rows, tokens), metric, reduce, direction, recovery, progress
    request = Request(senders, names.is_one(sender), *options, path, f"{{}} -> {target}")
    request.one_layer_at_a_time("Path patching")
    return request.on(model, clean, corrupt, client)
