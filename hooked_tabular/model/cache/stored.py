"""`ActivationCache`: the activations of one run, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.core import names
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run
from hooked_tabular.errors import HookNameError, InputError, check_choice, nearest, some
from hooked_tabular.model.cache import decomposition, saving
from hooked_tabular.model.cache.view import View
from hooked_tabular.system import memory
from hooked_tabular.system.devices import Device, choose_device

GRADIENT = "_grad"


class ActivationCache(Mapping[str, Tensor]):
    """Index it by full name, or as in `cache["pattern", 5, "sample_attn"]`.

    This class stores exactly the chosen points, and no weights. After a run with `incl_bwd=True`
    and a backward pass from its output, each name also has its gradient, under `name + "_grad"`.
    """

    def __init__(
        self,
        points: Mapping[str, HookPoint],
        chosen: Iterable[str],
        layouts: Mapping[str, Layout],
        view: View,
        incl_bwd: bool,
    ) -> None:
        self._all_points, self._points = points, {name: points[name] for name in chosen}
        self._layouts, self._view, self._incl_bwd = layouts, view, incl_bwd
        self._values: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._has_gradients = False
        if view.remove_batch_dim and (n_batch := layouts["blocks"].n_batch) != 1:
            raise InputError(f"remove_batch_dim needs a batch of 1, not {n_batch}.")
        view.check(layouts.values())

    @property
    def layout(self) -> Layout:
        """What the rows and tokens held of `blocks` stand for. Its `whole` describes the run."""
        return self.layout_of("blocks")

    def layout_of(self, name: names.Name) -> Layout:
        """The same for any stage, or for the stage that a hook belongs to."""
        is_stage = isinstance(name, str) and name in self._layouts
        return self._view.where.kept(
            self._layouts[str(name) if is_stage else self._find(name)[0].stage]
        )

    def save(self, path: str | Path, names_filter: names.NamesFilter | None = None) -> None:
        """Write every entry, or the named ones, with any gradients and the layouts, to one file.

        It holds no weights, so an entry that would be replayed is computed now.
        """
        chosen = (
            self._points if names_filter is None else names.select(names_filter, self._all_points)
        )
        points = [self._find(name)[0] for name in chosen]
        n_elements = sum(self._view.n_elements(p, self._layouts[p.stage]) for p in points)
        size = 4 * n_elements * (1 + self._has_gradients)
        memory.require(2 * size, torch.device("cpu"), "Saving this cache", "Pass names_filter.")
        entries: dict[str, Tensor] = {}
        for _, block in groupby(points, lambda point: point.name.split(".")[:2]):
            entries |= {point.name: x.cpu() for point, x in self._fetch(list(block)).items()}
        if self._has_gradients:
            entries |= {point.name + GRADIENT: self._gradient(point).cpu() for point in points}
        saving.write(Path(path), saving.Saved(self._all_points, self._layouts, self._view, entries))

    @staticmethod
    def load(path: str | Path, device: Device = "cpu") -> ActivationCache:
        """Open what `save` wrote. No model is needed."""
        points, layouts, view, entries = saving.read(Path(path), choose_device(device))
        values = {name: x for name, x in entries.items() if name in points}
        cache = ActivationCache(points, values, layouts, view, len(values) < len(entries))
        cache._values, cache._has_gradients = values, cache._incl_bwd
        cache._gradients = {n: entries[n + GRADIENT] for n in values if n + GRADIENT in entries}
        return cache

    def __getstate__(self) -> dict[str, Any]:
        """Without the hooks that are attached to the model's points."""
        bare = {n: saving.point_from(n, saving.describe(p)) for n, p in self._all_points.items()}
        return vars(self) | {"_all_points": bare, "_points": {n: bare[n] for n in self._points}}

    @property
    def nbytes(self) -> int:
        """The memory that this cache holds."""
        stored = [*self._values.values(), *self._gradients.values()]
        return sum({x.data_ptr(): x.nbytes for x in stored}.values())

    def __getitem__(self, key: names.Name) -> Tensor:
        point, gradient = self._find(key)
        if gradient and not self._has_gradients:
            raise HookNameError(
                f"{key!r} needs incl_bwd=True, and then .backward() on a score of the run's output."
            )
        return self._gradient(point) if gradient else self._value(point)

    def __contains__(self, key: object) -> bool:
        try:
            _, gradient = self._find(key)  # type: ignore[arg-type]
        except HookNameError:
            return False
        return self._has_gradients or not gradient

    def __iter__(self) -> Iterator[str]:
        yield from self._points
        if self._has_gradients:
            yield from (name + GRADIENT for name in self._points)

    def __len__(self) -> int:
        return len(self._points) * (1 + self._has_gradients)

    def __repr__(self) -> str:
        cuts = {"rows": self._view.where.rows, "tokens": self._view.where.tokens}
        kept = "".join(f", {axis}={cut!r}" for axis, cut in cuts.items() if cut is not None)
        return (
            f"ActivationCache of {len(self)} names, {self.nbytes / 1e6:,.1f} MB held{kept}\n"
            f"  such as {some(list(self)[:: max(1, len(self) // 2)][:3])}\n"
            f"{'Selected from: ' if kept else ''}{self._layouts['blocks']}"
        )

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        stage: str = "blocks",
        return_labels: bool = False,
    ) -> Any:
        """The stream at each depth, `[depth, batch, row, token, d_model]`.

        It runs from the stage's input to the input of block `layer`, or to the stage's output.
        `incl_mid` adds the stream between sublayers.
        """
        blocks, n_blocks = self._streams(stage), self._n_blocks(layer, stage)
        streams: dict[HookPoint, Tensor] = {}
        for start, _, *inside in blocks[:n_blocks]:
            streams |= self._fetch([start, *inside[:-1]] if incl_mid else [start])
        streams |= self._fetch([blocks[n_blocks][0] if n_blocks < len(blocks) else blocks[-1][1]])
        return _stack({point.name: x for point, x in streams.items()}, return_labels)

    def decompose_resid(
        self,
        layer: int | None = None,
        apply_ln: bool = False,
        by_head: bool = False,
        stage: str = "blocks",
        return_labels: bool = False,
    ) -> Any:
        """Parts that sum to a stream, `[part, batch, row, token, d_model]`.

        The stream is the input of block `layer`, or the stage's output, or with `apply_ln` the
        head's input. The parts are the stage's input ("embed") and each sublayer's output, or with
        `by_head` each head's, after every later norm with that norm's divisor held fixed.
        """
        return _stack(self._decompose(layer, apply_ln, by_head, stage), return_labels)

    def stack_head_results(
        self,
        layer: int | None = None,
        apply_ln: bool = False,
        incl_remainder: bool = False,
        stage: str = "blocks",
        return_labels: bool = False,
    ) -> Any:
        """The heads among the parts of `decompose_resid`, and if asked the sum of the rest."""
        parts = self._decompose(layer, apply_ln, True, stage)
        heads = {name: x for name, x in parts.items() if name.rpartition(".")[2].startswith("head")}
        if incl_remainder or not heads:
            heads["remainder"] = torch.stack([x for n, x in parts.items() if n not in heads]).sum(0)
        return _stack(heads, return_labels)

    def _streams(self, stage: str) -> list[list[HookPoint]]:
        """For each block: its input, its output, and then the stream after each sublayer."""
        check_choice("stage", stage, self._layouts)
        streams = (
            point
            for name, point in self._all_points.items()
            if name.startswith(f"{stage}.") and point.kind == "stream" and "row" in point.axes
        )
        return [list(block) for _, block in groupby(streams, HookPoint.layer)]

    def _n_blocks(self, layer: int | None, stage: str) -> int:
        n_blocks = len(self._streams(stage))
        return n_blocks if layer in (None, n_blocks) else names.check_layer(layer, n_blocks, stage)

    def _decompose(
        self, layer: int | None, apply_ln: bool, by_head: bool, stage: str
    ) -> decomposition.Parts:
        raise InputError(
            "A decomposition needs the whole cache and its model: run without names_filter."
        )

    def _fetch(self, points: Sequence[HookPoint]) -> dict[HookPoint, Tensor]:
        """The values at some points of one block."""
        return {point: self[point.name] for point in points}

    def storage_bytes(self, dtype: torch.dtype) -> int:
        """The memory that recording a run in `dtype` will take."""
        view = self._view
        count = sum(view.n_elements(p, self._layouts[p.stage]) for p in self._points.values())
        if not count:
            raise InputError(f"rows= and tokens= select nothing of {some(self._points)}.")
        return count * (view.dtype or dtype).itemsize * (1 + self._incl_bwd)

    def filled_by(self, run: Run) -> Run:
        """The same run, with the recorders that fill this cache."""
        return run.with_recorder(self._points, self._record)

    def await_backward(self, output: Tensor) -> None:
        """Start afresh on each backward pass from the run's output."""
        output.register_hook(lambda _: self._start_backward())

    def _start_backward(self) -> None:
        self._gradients.clear()
        self._has_gradients = True

    def _find(self, key: names.Name) -> tuple[HookPoint, bool]:
        first = key[0] if isinstance(key, tuple) and key else key
        gradient = isinstance(first, str) and first.endswith(GRADIENT)
        if gradient:
            bare = str(first).removesuffix(GRADIENT)
            key = bare if isinstance(key, str) else (bare, *key[1:])
        name = names.resolve(key, self._all_points)
        if name not in self._points:
            raise HookNameError(
                f"{name!r} was left out by names_filter. Nearest: {nearest(name, self._points)}."
            )
        return self._points[name], gradient

    def _record(self, before: Tensor, after: Tensor, point: HookPoint) -> None:
        self._values[point.name] = self._keep(after, point)
        if self._incl_bwd:
            after.register_hook(
                lambda g: self._gradients.update({point.name: self._keep(g, point)})
            )

    def _keep(self, x: Tensor, point: HookPoint) -> Tensor:
        return self._view(x.detach(), point, self._layouts[point.stage])

    def _value(self, point: HookPoint) -> Tensor:
        if point.name not in self._values:
            raise HookNameError(f"The run never reached {point.name!r}: no module calls it.")
        return self._values[point.name]

    def _gradient(self, point: HookPoint) -> Tensor:
        if point.name in self._gradients:
            return self._gradients[point.name]
        return torch.zeros_like(self._values[point.name])  # a later hook cut it off from the output


def _stack(parts: Mapping[str, Tensor], return_labels: bool) -> Tensor | tuple[Tensor, list[str]]:
    stacked = torch.stack(list(parts.values()))
    return (stacked, list(parts)) if return_labels else stacked
