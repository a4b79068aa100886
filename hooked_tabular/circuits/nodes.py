"""The nodes that a circuit is chosen from, and where each one is in its activation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.core import names, selection
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.latents import LatentPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import InputError, check_choice, some
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.slices import DIMENSIONS
from hooked_tabular.system import checksums

BY = (*selection.UNITS, "token", "role")
"""What a hook point can be split into nodes by. A point that lacks one is not split by it."""
COARSER = (
    'Use tables with the same columns, or leave "token" out of by. If a column is dropped as '
    "constant in only some of the tables, pass it in drop= to them all."
)


def node_point(sublayer: Sublayer) -> HookPoint:
    """Where a sublayer's nodes are by default."""
    return sublayer.hook_z if isinstance(sublayer, Attention) else sublayer.hook_out


def default_sites(model: HookedTabularTransformer) -> list[str]:
    return [node_point(s).name for block in model.blocks for s in block.sublayers.values()]


@dataclass(frozen=True)
class Nodes:
    """Numbered point by point, and within a point in the order of its dimensions."""

    by: list[str]
    splits: dict[str, dict[str, list]]
    """For each hook point, the labels on each dimension that it is split by."""
    stages: dict[str, str]
    """Each hook point's stage."""
    tokens: dict[str, list[str]]
    """For each stage, what each token is called."""
    columns: dict[str, dict[str, list[int]]]
    """For each stage, the tokens that each column is in."""
    dictionaries: dict[str, str]
    """For each point that holds latents, a checksum of what they stand for."""

    @classmethod
    def of(
        cls,
        model: HookedTabularTransformer,
        layouts: Mapping[str, Layout],
        sites: names.NamesFilter | None,
        by: str | Sequence[str],
    ) -> Nodes:
        listed = [by] if isinstance(by, str) else list(by)
        for dimension in listed:
            check_choice("Each of by", dimension, ("layer", *BY))
        by, points = [dimension for dimension in BY if dimension in listed], model.points
        chosen = set(names.select(default_sites(model) if sites is None else sites, points))
        stages = {name: points[name].stage for name in model.running_order() if name in chosen}
        splits = {
            name: {d: _distinct(x) for d, x in _labels(points[name], layouts, by).items()}
            for name in stages
        }
        used = {stages[name]: layouts[stages[name]] for name in splits if "token" in splits[name]}
        tokens = {stage: layout.token_labels for stage, layout in used.items()}
        columns = {
            stage: {str(c): layout.tokens_of(c) for c in layout.columns}
            for stage, layout in used.items()
        }
        dictionaries = {
            name: checksums.of_content(None, {"W_dec": point.coder.W_dec.detach()})
            for name in stages
            if isinstance(point := points[name], LatentPoint)
        }
        return cls(by, splits, stages, tokens, columns, dictionaries)

    def to_json(self) -> dict[str, Any]:
        """The order of `splits` numbers the nodes, and JSON's objects promise no order."""
        splits = [(name, list(split.items())) for name, split in self.splits.items()]
        return asdict(self) | {"splits": splits}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Nodes:
        splits: Any = {name: dict(split) for name, split in fields["splits"]}
        return cls(**fields | {"splits": splits})

    def __len__(self) -> int:
        return sum(prod(map(len, split.values())) for split in self.splits.values())

    def shared_with(self, model: HookedTabularTransformer, layouts: Mapping[str, Layout]) -> Nodes:
        """The same nodes, if a table with these layouts has them too.

        A token keeps its columns' names only if that table gives it the same ones.
        """
        other = Nodes.of(model, layouts, list(self.splits), self.by)
        if other.dictionaries != self.dictionaries:
            raise InputError("The circuit's latents are those of another dictionary.")
        for stage, labels in self.tokens.items():
            if len(theirs := other.tokens[stage]) != len(labels):
                raise InputError(
                    f"Its {len(theirs)} tokens are {some(theirs)}, and the circuit's {len(labels)} "
                    f"are {some(labels)}. {COARSER}"
                )
            places = other.columns[stage]
            if moved := [c for c, at in self.columns[stage].items() if places.get(c, at) != at]:
                raise InputError(
                    f"The columns {some(moved)} are in other tokens than in the circuit, whose "
                    f"nodes go by position. Their order differs, or one was dropped. {COARSER}"
                )
        if odd := [name for name, split in self.splits.items() if other.splits[name] != split]:
            raise InputError(f"The circuit's nodes do not fit the shape of {some(odd)}.")
        tokens = {
            stage: [
                label if label == theirs else f"<token {i}>"
                for i, (label, theirs) in enumerate(zip(labels, other.tokens[stage], strict=True))
            ]
            for stage, labels in self.tokens.items()
        }
        columns = {stage: other.columns[stage] | ours for stage, ours in self.columns.items()}
        return replace(self, tokens=tokens, columns=columns)

    def numbers(
        self, points: Mapping[str, HookPoint], layouts: Mapping[str, Layout]
    ) -> dict[str, Int[Tensor, "..."]]:
        """For each point, the node that each position is in. It broadcasts against the point."""
        numbers, start = {}, 0
        for name, split in self.splits.items():
            point = points[name]
            within = np.zeros([1] * len(point.axes), dtype=np.int64)
            for dimension, labels in _labels(point, layouts, self.by).items():
                axis = selection.axis_of(point, DIMENSIONS[dimension])
                shape = [-1 if i == axis else 1 for i in range(within.ndim)]
                places = pd.Index(split[dimension]).get_indexer(pd.Index(labels)).clip(0)
                within = within * len(split[dimension]) + places.reshape(shape)
            numbers[name] = torch.from_numpy(start + within)
            start += prod(map(len, split.values()))
        return numbers

    @cached_property
    def frame(self) -> pd.DataFrame:
        """One line for each node. What a node is not split by is missing."""
        lines: list[dict[str, Any]] = []
        for name, split in self.splits.items():
            layer, tokens = names.layer_of(name), self.tokens.get(self.stages[name], [])
            stage, *within = name.split(".")
            part = name if layer is None else within[1].removeprefix("hook_")
            sublayer = part if layer is None or stage == "blocks" else f"{stage}.{part}"
            for labels in product(*split.values()):
                line: dict[str, Any] = dict(zip(split, labels, strict=True))
                label = tokens[line["token"]] if "token" in line else None
                lines.append(
                    line
                    | {"layer": layer, "sublayer": sublayer, "token_label": label, "hook": name}
                )
        used = {"head", "token", "role"}.union(*self.splits.values())
        order = ["layer", "sublayer", *(d for d in BY if d in used), "token_label", "hook"]
        return typed(pd.DataFrame(lines, columns=order)).rename_axis("node")


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Positions as integers that may be missing, and the rest as text."""
    counted = ("layer", *selection.UNITS, "token")
    kinds = {c: "Int64" if c.rpartition("_")[2] in counted else "str" for c in frame}
    return frame.astype(kinds).mask(frame.isna())  # pandas 2 would make a word of a gap


def _labels(point: HookPoint, layouts: Mapping[str, Layout], by: Sequence[str]) -> dict[str, list]:
    """For each of `by` that the point has, the label of every position on its axis.

    It is None where a dictionary has no latents, so that an edit there does nothing.
    """
    layout = layouts[point.stage]
    labels: dict[str, list] = {}
    for dimension in by:
        along = DIMENSIONS[dimension]
        if (axis := selection.find_axis(point, along)) is None:
            continue
        size, span = point.shape(layout)[axis], slice(None)
        if along in point.roles:
            span = selection.role_span(point, layout, along, point.roles[along])
        places = selection.start_of(point, along, layout) + np.arange(size)
        named = selection.row_roles(layout, places) if dimension == "role" else places
        labels[dimension] = [None] * size
        labels[dimension][span] = named[span].tolist()
    return labels


def _distinct(labels: list) -> list:
    return [label for label in dict.fromkeys(labels) if label is not None]
