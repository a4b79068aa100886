"""Path patching: a sender's effect through one receiver, with everything between held still."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.core import names
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Crop, Indices, Rows, Tokens
from hooked_tabular.core.selection import Where
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.patching.grid import Grid, patches
from hooked_tabular.patching.pair import Direction, Pair, Run
from hooked_tabular.sweeps.runs import (
    SteppedRun,
    counted,
    find_points,
    frozen_crop,
    owner,
    recording,
    sublayer_outputs,
    watched,
)
from hooked_tabular.system import memory

RECEIVERS = ("blocks", "unembed")
NOTHING = Crop(slice(0), slice(0))


@torch.no_grad()
def path_patch(
    model: HookedTabularTransformer,
    clean: Run,
    corrupt: Run,
    sender: str,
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
) -> xr.DataArray:
    """Patch each slice of the sender, and let only the receiver see it.

    The sender comes from `clean`. The sublayers in between keep their `corrupt` outputs, while the
    norms run. The receiver's value is recorded, and `corrupt` is rerun with only that replaced.

    Args:
        sender: A site in `blocks`: "hook_write", "mlp.hook_out", "sample_attn.hook_z" and so on.
            Layers that do not come before the receiver are left out of the result.
        receiver: A full hook name in `blocks`, such as "blocks.7.sample_attn.hook_q" or
            "blocks.7.mlp.hook_in", or "unembed.hook_in" for the output.
        receiver_head: Replace only these heads of the receiver.

    The other arguments and the result are as in `activation_patch`; `rows` and `tokens` confine
    the sender.
    """
    senders = find_points(model, sender, layers)
    target = model.hook_dict[names.resolve(receiver, model.hook_dict)]
    if not senders[0].name.startswith("blocks.") or target.name.split(".")[0] not in RECEIVERS:
        raise InputError(
            f"A path runs within blocks or on to unembed, not from {sender!r} to {receiver!r}."
        )
    pair = Pair(model, clean, corrupt, direction, metric, reduce, senders)
    heads = Where(heads=receiver_head).mask(target, pair.layouts["blocks"])
    with pair.in_base():
        paths = _Paths(model, pair.inputs, senders, target)
        if not paths.senders:
            raise InputError(
                f"There is no path: the receiver {target.name!r} does not come after the sender "
                f"{sender!r}."
            )
        grid = Grid(pair, paths.senders, by, rows, tokens)
        senders = grid.single_points("Path patching")
        base_score = pair.score(paths.base_output)
        if recovery:
            pair.gap(base_score)
        outputs = (
            output
            for point in senders
            for output in paths.send(point, pair.source[point.name], grid.masks(), heads)
        )
        scores = pair.scores(counted(outputs, len(grid), "paths", progress))
    name = f"{sender} -> {target.name}"
    return grid.label(scores - base_score, base_score, recovery, name)


class _Paths:
    """The base run, with what it takes to hold it still on the way to one receiver."""

    def __init__(
        self,
        model: HookedTabularTransformer,
        inputs: Inputs,
        senders: list[HookPoint],
        target: HookPoint,
    ) -> None:
        self.model, self.target, self.run = model, target, SteppedRun(model, inputs)
        # The output depends on nothing but these, so for them no second run is needed.
        self.direct = target.name in ("unembed.hook_in", "unembed.hook_out")
        self.last = target.layer() if target.name.startswith("blocks.") else model.cfg.n_layers - 1
        layout, self.outputs = self.run.layout, sublayer_outputs(model)
        between = [p for p in self.outputs if not self.direct and p.layer() <= self.last]
        n_whole = len(self.outputs if watched(model) else between)
        size = n_whole * memory.whole_bytes(self.outputs[0], layout, model.dtype)
        memory.require(size, model.device, "Holding this path still", "Use fewer rows or columns.")
        with (
            recording(self.outputs, frozen_crop(model, layout)) as cropped,
            recording(between) as whole,
            recording([*senders, target], NOTHING) as reached,
        ):
            self.base_output = model.resume(self.run.resid, layout, 0)
        self.held, order = cropped | whole, list(reached)
        self.senders = [point for point in senders if order.index(point) < order.index(target)]
        if not self.direct:
            self.receiver_input = model.run_blocks(self.run.resid, layout, range(self.last))

    def send(
        self, sender: HookPoint, value: Tensor, masks: Iterable[Tensor], heads: Tensor
    ) -> Iterator[Output]:
        """The output for each slice of one sender. Senders must come in running order."""
        model, layer, layout = self.model, sender.layer(), self.run.layout
        resid, own_block = self.run.step(layer, [p for p in self.outputs if p.layer() == layer])
        live = (self._producer(sender), self._producer(self.target))
        frozen = {point: x for point, x in (self.held | own_block).items() if point not in live}
        kept = [] if self.direct else [self.target]
        for mask in masks:
            with model.hooks(patches({sender: value}, mask)), recording(kept) as received:
                output = model.resume(resid, layout, layer, frozen)
            if not self.direct:
                with model.hooks(patches(received, heads)):
                    output = model.resume(self.receiver_input, layout, self.last)
            yield output

    def _producer(self, point: HookPoint) -> HookPoint | None:
        """The output of the sublayer that must run for the point to be reached."""
        sublayer = owner(self.model, point)
        after_the_add = point.name.endswith(("hook_resid", "post_norm.hook_scale"))
        return None if sublayer is None or after_the_add else sublayer.hook_out
