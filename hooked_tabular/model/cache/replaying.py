"""The cache that offers every name and stores little."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hooked_tabular.core.hooks import HookedModule, HookHandle, HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import StaleCacheError
from hooked_tabular.model.cache.replay import exit_of, replay
from hooked_tabular.model.cache.stored import ActivationCache
from hooked_tabular.model.cache.view import View
from hooked_tabular.model.network import Network
from hooked_tabular.system import checksums, memory


@dataclass
class Unit:
    """A block or the head, with the point that holds its input."""

    module: HookedModule
    entry: HookPoint


class ReplayingCache(ActivationCache):
    """Offers every name but stores little: block inputs, and whatever cannot be recomputed."""

    def __init__(
        self, model: Network, layouts: Mapping[str, Layout], view: View, incl_bwd: bool
    ) -> None:
        points = model.points
        super().__init__(model, points, layouts, view, incl_bwd)
        units = [
            Unit(b, b.hook_resid_pre) for stage in model.stages for b in model.blocks_of(stage)
        ]
        units.append(Unit(model.unembed, model.blocks[-1].hook_resid_post))
        self._unit_of = {p.name: unit for unit in units for p in unit.module.points.values()}
        self._checksums = {unit.module: checksums.quick(unit.module) for unit in units}
        # The head's entry is left to a replay, so that the run can still prune its last block.
        self._always = {u.entry.name for u in units[:-1]} | (points.keys() - self._unit_of.keys())
        if incl_bwd:
            self._always |= {exit_of(unit.module).name for unit in units}
        self._hooked = {name for name, p in points.items() if p.fwd_hooks or p.bwd_hooks}
        self._passed_on: dict[str, Tensor] = {}

    def storage_bytes(self, dtype: torch.dtype) -> int:
        certain = self._always | self._hooked if self._incl_bwd else self._always
        points = (self._points[name] for name in certain)
        total = sum(memory.whole_bytes(p, self._layouts[p.stage], dtype) for p in points)
        return total * (1 + self._incl_bwd)

    def recorders(self) -> Iterator[HookHandle]:
        return (self._points[name].observe(self._record) for name in self._always | self._hooked)

    def _start_backward(self) -> None:
        super()._start_backward()
        self._passed_on.clear()

    def _record(self, before: Tensor, after: Tensor, point: HookPoint) -> None:
        name = point.name
        if name in self._always or self._incl_bwd:
            super()._record(before, after, point)
        elif not torch.equal(before, after):
            memory.require(
                after.nbytes * memory.COPIES_IN_FLIGHT,
                after.device,
                f"Keeping the edit to {name!r} and finishing the run",
                "Pass names_filter, which stores only what it names.",
            )
            super()._record(before, after, point)
        if self._incl_bwd and name in self._hooked:
            before.register_hook(lambda g: self._passed_on.update({name: self._keep(g, point)}))

    def _keep(self, x: Tensor, point: HookPoint) -> Tensor:
        # No copy: the model never writes to what a hook point has seen, and indexing copies.
        return x.detach().to(self._view.device)

    def _value(self, point: HookPoint) -> Tensor:
        return self._fetch([point])[point]

    def _fetch(self, points: Sequence[HookPoint]) -> dict[HookPoint, Tensor]:
        missing = [point for point in points if point.name not in self._values]
        whole = self._values | (self._replay(missing) if missing else {})
        return {p: self._view(whole[p.name], p, self._layouts[p.stage]) for p in points}

    def _edited(self) -> set[str]:
        return self._hooked & self._values.keys()

    def _gradient(self, point: HookPoint) -> Tensor:
        if point.name in self._values:
            whole = super()._gradient(point)
        else:
            last = exit_of(self._unit_of[point.name].module)
            whole = self._replay([point], super()._gradient(last))[point.name]
        return self._view(whole, point, self._layouts[point.stage])

    def _replay(
        self, points: Sequence[HookPoint], output_gradient: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The points must be in one block."""
        point = points[0]
        unit, layout = self._unit_of[point.name], self._layouts[point.stage]
        if checksums.quick(unit.module) != self._checksums[unit.module]:
            raise StaleCacheError(
                f"{point.name!r} must be recomputed, but the weights have changed or moved since "
                "the run. Run again, or pass names_filter to store it."
            )
        if unit.entry.name not in self._values:
            self._values[unit.entry.name] = self._keep(
                self._replay([unit.entry])[unit.entry.name], unit.entry
            )
        x = self._values[unit.entry.name].to(self._model.device)
        memory.require(
            memory.COPIES_IN_FLIGHT * max(memory.whole_bytes(p, layout, x.dtype) for p in points),
            x.device,
            f"Recomputing {point.name!r}",
            "It is computed whole before rows= and tokens= select from it, so use fewer rows "
            "(n_context, n_test) or columns.",
        )
        values = {name: self._values[name] for name in self._edited()}
        passed_on = {name: self._passed_on.get(name) for name in self._hooked if self._incl_bwd}
        return replay(
            unit.module, x, layout, [p.name for p in points], values, passed_on, output_gradient
        )
