"""The cache that offers every name and stores little."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hooked_tabular.components.block import Block
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run
from hooked_tabular.errors import HookNameError, InputError, StaleCacheError
from hooked_tabular.model import footprint
from hooked_tabular.model.cache import decomposition
from hooked_tabular.model.cache.replay import exit_of, replay
from hooked_tabular.model.cache.stored import ActivationCache
from hooked_tabular.model.cache.view import View
from hooked_tabular.model.network import Network
from hooked_tabular.system import checksums, memory


class _Replayable:
    """A block or the head, with the name of its input, and what it was when the run was made."""

    def __init__(self, module: Block | Unembed, entry: HookPoint) -> None:
        self.module, self.entry, self.at_the_run = module, entry, _state(module)

    def check(self, name: str) -> None:
        if _state(self.module) != self.at_the_run:
            raise StaleCacheError(
                f"{name!r} must be recomputed, but the weights have changed or moved since the "
                "run, or a module was replaced. Run again, or pass names_filter to store it."
            )


def _state(module: Block | Unembed) -> tuple[bytes, list[type]]:
    return checksums.quick(module), [type(part) for part in module.modules()]


class ReplayingCache(ActivationCache):
    """Offers every name but stores little: block inputs, and whatever cannot be recomputed."""

    def __init__(
        self, model: Network, run: Run, layouts: Mapping[str, Layout], view: View, incl_bwd: bool
    ) -> None:
        super().__init__(run.points, run.points, layouts, view, incl_bwd)
        self._model, self._device = model, model.device
        self._blocks = {stage: model.blocks_of(stage) for stage in model.stages}
        parts = [_Replayable(b, b.hook_resid_pre) for bs in self._blocks.values() for b in bs]
        self._head = _Replayable(model.unembed, model.blocks[-1].hook_resid_post)
        self._parts = {part.module.path: part for part in (*parts, self._head)}
        # The head's entry is left to a replay, so that the run can still prune its last block.
        self._always = {part.entry.name for part in parts}
        self._always |= {name for name in run.points if name.startswith("embed.")}
        if incl_bwd:
            self._always |= {exit_of(part.module) for part in self._parts.values()}
        self._hooked = {*run.fwd_hooks, *run.bwd_hooks}
        # A replay runs no dictionary, which may be gone by then. One that edits counts as a hook.
        for point in run.latents.values():
            self._always.add(point.name)
            if point.name in self._hooked or not point.keep_error:
                self._hooked = self._hooked - {point.name} | {point.site, point.reads}
        self._autocast = None
        if torch.amp.is_autocast_available(kind := self._device.type):
            self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._passed_on: dict[str, Tensor] = {}

    def storage_bytes(self, dtype: torch.dtype) -> int:
        certain = self._always | self._hooked if self._incl_bwd else self._always
        points = (self._points[name] for name in certain)
        total = sum(p.nbytes(self._layouts[p.stage], dtype) for p in points)
        return total * (1 + self._incl_bwd)

    def filled_by(self, run: Run) -> Run:
        return run.with_recorder(self._always | self._hooked, self._record)

    def _start_backward(self) -> None:
        super()._start_backward()
        self._passed_on.clear()

    def _record(self, before: Tensor, after: Tensor, point: HookPoint) -> None:
        name = point.name
        if name in self._always or self._incl_bwd:
            super()._record(before, after, point)
        elif not torch.equal(before, after):
            memory.require(
                after.nbytes * footprint.STREAMS,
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
        if unreached := [point.name for point in points if point.name not in whole]:
            raise HookNameError(f"The run never reached {unreached[0]!r}: no module calls it.")
        return {p: self._view(whole[p.name], p, self._layouts[p.stage]) for p in points}

    def _edited(self) -> set[str]:
        return self._hooked & self._values.keys()

    def _gradient(self, point: HookPoint) -> Tensor:
        if point.name in self._values:
            whole = super()._gradient(point)
        else:
            last = self._points[exit_of(self._part_of(point).module)]
            whole = self._replay([point], super()._gradient(last))[point.name]
        return self._view(whole, point, self._layouts[point.stage])

    def _decompose(
        self, layer: int | None, apply_ln: bool, by_head: bool, stage: str
    ) -> decomposition.Parts:
        n_blocks = self._n_blocks(layer, stage)
        blocks = self._blocks[stage]
        if apply_ln and (stage != "blocks" or n_blocks < len(blocks)):
            raise InputError(
                "apply_ln uses the head's norm, so it applies to the last stream only."
            )
        n_parts = sum(
            getattr(s, "n_heads", 1) if by_head else 1
            for b in blocks[:n_blocks]
            for s in b.sublayers.values()
        )
        n_elements = self._view.n_elements(blocks[0].hook_resid_pre, self._layouts[stage])
        memory.require(
            3 * n_parts * n_elements * self._model.dtype.itemsize,
            torch.device(self._view.device or self._device),
            "This decomposition",
            'Make the cache with rows="test" and tokens="label".',
        )
        head = self._model.unembed if apply_ln else None
        return decomposition.decompose(blocks, n_blocks, head, self._fetch, self._edited(), by_head)

    def _part_of(self, point: HookPoint) -> _Replayable:
        return self._parts.get(".".join(point.name.split(".")[:2]), self._head)

    def _replay(
        self, points: Sequence[HookPoint], output_gradient: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The points must be in one block."""
        point = points[0]
        part, layout = self._part_of(point), self._layouts[point.stage]
        part.check(point.name)
        if (entry := part.entry.name) not in self._values:
            self._values[entry] = self._keep(self._replay([part.entry])[entry], part.entry)
        x = self._values[entry].to(self._device)
        memory.require(
            self._replay_bytes(part.module, points, output_gradient is not None),
            x.device,
            f"Recomputing {point.name!r}",
            "It is computed whole before rows= and tokens= select from it, so use fewer rows "
            "(n_context, n_test) or columns.",
        )
        edited = {name: self._values[name] for name in self._edited()}
        with self._precision_of_the_run():
            return replay(
                part.module,
                x,
                layout,
                [p.name for p in points],
                edited,
                self._passed_on,
                output_gradient,
            )

    def _replay_bytes(
        self, module: Block | Unembed, points: Sequence[HookPoint], grad: bool
    ) -> int:
        layout = self._layouts[points[0].stage]
        run, _ = Run(layout, module.points, bare=True).recording(point.name for point in points)
        sizes = footprint.Footprint(self._model, layout, run)
        kept = sum(map(sizes.size, points))
        if isinstance(module, Unembed):
            return 4 * kept + sizes.head(grad)
        return (
            kept + sizes.resident(sizes.block(module, grad)) + (sizes.saved(module) if grad else 0)
        )

    def _precision_of_the_run(self) -> AbstractContextManager[object]:
        return torch.autocast(*self._autocast) if self._autocast else nullcontext()
