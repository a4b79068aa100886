"""The file of a saved cache: its entries, and what their names and positions mean."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.indices import Ids, Positions
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.selection import Where
from hooked_tabular.model.cache.view import View
from hooked_tabular.system import labels
from hooked_tabular.system.formats import Format

FORMAT = Format("hooked_tabular.cache", 1, "a saved cache")
ARRAYS = ("row_ids", "classes")


class Saved(NamedTuple):
    points: Mapping[str, HookPoint]
    layouts: Mapping[str, Layout]
    view: View
    entries: Mapping[str, Tensor]


def write(path: Path, saved: Saved) -> None:
    where = saved.view.where
    described = {
        "points": {name: describe(point) for name, point in saved.points.items()},
        "layouts": {stage: _layout_to_json(layout) for stage, layout in saved.layouts.items()},
        "rows": _choice_to_json(where.rows),
        "tokens": _choice_to_json(where.tokens),
        "remove_batch_dim": saved.view.remove_batch_dim,
        "entries": list(saved.entries),
    }
    FORMAT.write_tensors(path, saved.entries, described)


def read(path: Path, device: torch.device | str) -> Saved:
    tensors, described = FORMAT.read_tensors(path)
    where = Where(_choice_from_json(described["rows"]), _choice_from_json(described["tokens"]))
    return Saved(
        {name: point_from(name, point) for name, point in described["points"].items()},
        {stage: _layout_from_json(layout) for stage, layout in described["layouts"].items()},
        View(where, device, None, described["remove_batch_dim"]),
        {name: tensors[name].to(device, copy=True) for name in described["entries"]},
    )


def describe(point: HookPoint) -> dict[str, Any]:
    """All of a point but what is attached to it."""
    return {"axes": " ".join(point.axes), "kind": point.kind, "stage": point.stage, **point.sizes}


def point_from(name: str, described: Mapping[str, Any]) -> HookPoint:
    point = HookPoint(**described)
    point.name, point.stage = name, described["stage"]
    return point


def _layout_to_json(layout: Layout) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for field in fields(layout):
        value = getattr(layout, field.name)
        if value is not None and field.name in ARRAYS:
            stored[field.name] = labels.array_to_json(value)
        else:
            stored[field.name] = value.tolist() if torch.is_tensor(value) else labels.to_json(value)
    return stored


def _layout_from_json(stored: Mapping[str, Any]) -> Layout:
    values: dict[str, Any] = {}
    for name, value in stored.items():
        if value is not None and name in ARRAYS:
            values[name] = labels.array_from_json(value)
        else:
            values[name] = (
                torch.tensor(value) if isinstance(value, list) else labels.from_json(value)
            )
    return Layout(**values)


def _choice_to_json(choice: Any) -> Any:
    if choice is None or isinstance(choice, str):
        return choice
    if isinstance(choice, Ids):
        return {"ids": [labels.to_json(one) for one in choice.ids]}
    if isinstance(choice, Positions):
        return {"positions": _choice_to_json(choice.places)}
    if isinstance(choice, slice):
        return {"slice": labels.to_json((choice.start, choice.stop, choice.step))}
    return torch.as_tensor(choice).tolist()


def _choice_from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if "ids" in stored:
        return Ids([labels.from_json(one) for one in stored["ids"]])
    if "positions" in stored:
        return Positions(_choice_from_json(stored["positions"]))
    return slice(*labels.from_json(stored["slice"]))
