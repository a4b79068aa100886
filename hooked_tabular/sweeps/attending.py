"""One pass that summarises attention patterns, which are rebuilt one token at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod

import torch
import xarray as xr
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.components import patterns
from hooked_tabular.components.attention import Attention
from hooked_tabular.components.patterns import Pattern
from hooked_tabular.core import selection
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.core.run import Values
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer


def sublayers_of(
    model: HookedTabularTransformer,
    stage: str,
    kind: type | tuple[type, ...],
    layers: Iterable[int] | None,
) -> dict[tuple[int, str], Attention]:
    blocks = model.blocks_of(stage)
    return {
        (i, name): sublayer
        for i in model.check_layers(layers, stage)
        for name, sublayer in blocks[i].sublayers.items()
        if isinstance(sublayer, Attention) and isinstance(sublayer, kind)
    }


@dataclass
class Query:
    """Some attention sublayers of one stage, and the queries to look at in each."""

    model: HookedTabularTransformer
    inputs: Inputs
    stage: str
    kind: type | tuple[type, ...]
    layers: Iterable[int] | None
    rows: Rows
    tokens: Tokens

    def __post_init__(self) -> None:
        self.sublayers = sublayers_of(self.model, self.stage, self.kind, self.layers)
        kinds: dict[int, list[tuple[str, int]]] = {}
        for (layer, name), sublayer in self.sublayers.items():
            kinds.setdefault(layer, []).append((name, sublayer.n_heads))
        if len(set(map(tuple, kinds.values()))) != 1:
            raise InputError(
                "The chosen layers must have attention of this kind, with the same names and "
                f"heads in the same order. Choose like ones with layers=; they have {kinds}."
            )
        self.layout = self.model.layouts(self.inputs)[self.stage]
        self.places = self.layout.row_indices(self.rows)
        self.row_ids = selection.row_ids(self.layout, self.places.numpy())

    def run(
        self, name: str, summarise: Callable[[Pattern], Tensor], **coords: Iterable
    ) -> xr.DataArray:
        """Each sublayer's summary, averaged over the token positions. `coords` are its own axes."""
        n_tokens = len(self.layout.token_indices(self.tokens))

        def mean(each: Iterator[Pattern]) -> Tensor:
            return reduce(torch.add, map(summarise, each)).cpu() / n_tokens

        return self.run_by_token(name, mean, **coords)

    @torch.no_grad()
    def run_by_token(
        self, name: str, summarise: Callable[[Iterator[Pattern]], Tensor], **coords: Iterable
    ) -> xr.DataArray:
        """The same, for a function that makes a CPU tensor of all the positions' patterns."""
        rows, (_, run) = self.places.to(self.model.device), self.model.start(self.inputs)
        tokens = self.layout.token_indices(self.tokens).tolist()
        owners = {name: s for s in self.sublayers.values() for name in patterns.sources(s, run)}
        seen: Values = {}
        summaries = []

        def record(before: Tensor, after: Tensor, point: HookPoint) -> None:
            seen[point.name], sublayer = after[0], owners[point.name]
            if point.name == patterns.sources(sublayer, run)[-1]:
                rebuilt = patterns.rebuilt(sublayer, seen, self.layout, rows, tokens)
                summaries.append(summarise(rebuilt))
                seen.clear()

        recorded, layouts = run.with_recorder(owners, record), self.model.layouts(self.inputs)
        n_heads = max(sublayer.n_heads for sublayer in self.sublayers.values())
        n_keys = max(s.hook_pattern.shape(self.layout)[-1] for s in self.sublayers.values())
        n_each = prod(len(list(labels)) for labels in coords.values())
        held = 4 * n_heads * (3 * len(rows) * n_keys + 2 * len(self.sublayers) * n_each)
        advice = "Choose fewer layers or rows."
        self.model.require_memory(layouts, False, recorded, held, "This summary's run", advice)
        self.model.complete(self.inputs, recorded)
        layers, names = (list(dict.fromkeys(part)) for part in zip(*self.sublayers, strict=True))
        values = torch.stack(summaries).unflatten(0, (len(layers), len(names))).numpy()
        labels = {"layer": layers, "sublayer": names, "head": range(values.shape[2]), **coords}
        result = xr.DataArray(values, labels, list(labels), name, {"stage": self.stage})
        if (
            "row" in coords
            and (known := metrics.labels_at(self.inputs, self.layout, self.places)) is not None
        ):
            result.coords["test_label"] = "row", self.inputs.original_labels(known[0])
        return result


def lone_sublayer(result: xr.DataArray) -> xr.DataArray:
    """The `sublayer` dimension stays only where a block attends across rows more than once."""
    return result.squeeze("sublayer", drop=True) if result.sizes["sublayer"] == 1 else result
