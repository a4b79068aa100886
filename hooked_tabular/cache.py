"""`ActivationCache`: the activations of one run, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from hooked_tabular import memory, names
from hooked_tabular.errors import HookNameError, InputError, StaleCacheError, nearest
from hooked_tabular.hooks import HookedModule, HookHandle, HookPoint
from hooked_tabular.layout import Layout, Rows, Tokens
from hooked_tabular.replay import checksum, exit_of, replay

GRADIENT = "_grad"


@dataclass(frozen=True)
class View:
    """The part of each activation that a cache returns, and where."""

    rows: Rows = None
    tokens: Tokens = None
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None
    remove_batch_dim: bool = False

    def check(self, layouts: Iterable[Layout]) -> None:
        """Refuse, before the run, a selection that fits no stage."""
        errors = []
        for layout in layouts:
            try:
                layout.row_indices(self.rows)
                layout.token_indices(self.tokens)
                return
            except InputError as error:
                errors.append(error)
        raise errors[-1]

    def indices(self, point: HookPoint, layout: Layout) -> dict[int, Tensor]:
        """The positions kept on each selected axis. Key axes are always whole."""
        picked = {}
        if self.rows is not None and "row" in point.axes:
            picked[point.axes.index("row")] = layout.row_indices(self.rows)
        if self.tokens is not None and "token" in point.axes:
            picked[point.axes.index("token")] = layout.token_indices(self.tokens)
        return picked

    def n_elements(self, point: HookPoint, layout: Layout) -> int:
        picked = self.indices(point, layout)
        return prod(len(picked[i]) if i in picked else n for i, n in enumerate(point.shape(layout)))

    def __call__(self, x: Tensor, point: HookPoint, layout: Layout) -> Tensor:
        """A tensor of its own, holding the selected part of `x`."""
        picked = self.indices(point, layout)
        for axis, index in picked.items():
            x = x.index_select(axis, index.to(x.device))
        if self.remove_batch_dim and point.axes[0] == "batch":
            x = x[0]
        return x.to(self.device, self.dtype, copy=not picked).contiguous()


class ActivationCache(Mapping[str, Tensor]):
    """Index it by full name, or as in `cache["pattern", 5, "sample_attn"]`.

    This class stores exactly the chosen points. After a run with `incl_bwd=True` and a
    backward pass from its output, each name also has its gradient, under `name + "_grad"`.
    """

    def __init__(
        self,
        points: Mapping[str, HookPoint],
        chosen: Iterable[str],
        layouts: Mapping[str, Layout],
        view: View,
        incl_bwd: bool,
    ) -> None:
        self._all_points = points
        self._points = {name: points[name] for name in chosen}
        self._layouts, self._view, self._incl_bwd = layouts, view, incl_bwd
        self._values: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._has_gradients = False
        if view.remove_batch_dim and self.layout.n_batch != 1:
            raise InputError(f"remove_batch_dim needs a batch of 1, not {self.layout.n_batch}.")
        view.check(layouts.values())

    @property
    def layout(self) -> Layout:
        """The layout of `blocks`. It describes the whole run, whatever `rows` and `tokens` keep."""
        return self._layouts["blocks"]

    def layout_of(self, name: names.Name) -> Layout:
        """The layout of a stage, or of the stage that a hook belongs to."""
        if isinstance(name, str) and name in self._layouts:
            return self._layouts[name]
        return self._layouts[self._find(name)[0].stage]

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
        return f"ActivationCache({len(self)} names, {self.nbytes / 1e6:,.1f} MB held)"

    def storage_bytes(self, dtype: torch.dtype) -> int:
        """The memory that recording a run in `dtype` will take."""
        view = self._view
        count = sum(view.n_elements(p, self._layouts[p.stage]) for p in self._points.values())
        return count * (view.dtype or dtype).itemsize * (1 + self._incl_bwd)

    def recorders(self) -> Iterator[HookHandle]:
        """Attach what fills this cache during the next run."""
        return (point.observe(self._record) for point in self._points.values())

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
        return self._values[point.name]

    def _gradient(self, point: HookPoint) -> Tensor:
        if point.name in self._gradients:
            return self._gradients[point.name]
        return torch.zeros_like(self._values[point.name])  # a later hook cut it off from the output


@dataclass
class Unit:
    """A block or the head, with the point that holds its input."""

    module: HookedModule
    entry: HookPoint


class ReplayingCache(ActivationCache):
    """Offers every name but stores little: block inputs, and whatever cannot be recomputed."""

    def __init__(
        self,
        points: Mapping[str, HookPoint],
        units: list[Unit],
        layouts: Mapping[str, Layout],
        view: View,
        incl_bwd: bool,
    ) -> None:
        super().__init__(points, points, layouts, view, incl_bwd)
        self._unit_of = {p.name: unit for unit in units for p in unit.module.points.values()}
        self._checksums = {unit.module: checksum(unit.module) for unit in units}
        self._always = {unit.entry.name for unit in units} | (points.keys() - self._unit_of.keys())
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
        # No copy: the model never writes in place, and indexing hands out copies.
        return x.detach().to(self._view.device)

    def _value(self, point: HookPoint) -> Tensor:
        whole = self._values[point.name] if point.name in self._values else self._replay(point)
        return self._view(whole, point, self._layouts[point.stage])

    def _gradient(self, point: HookPoint) -> Tensor:
        if point.name in self._values:
            whole = super()._gradient(point)
        else:
            last = exit_of(self._unit_of[point.name].module)
            whole = self._replay(point, super()._gradient(last))
        return self._view(whole, point, self._layouts[point.stage])

    def _replay(self, point: HookPoint, output_gradient: Tensor | None = None) -> Tensor:
        unit, layout = self._unit_of[point.name], self._layouts[point.stage]
        now = checksum(unit.module)
        if not torch.equal(now.cpu(), self._checksums[unit.module].cpu()):
            raise StaleCacheError(
                f"{point.name!r} must be recomputed, but the weights have changed since the run. "
                "Run again, or pass names_filter to store it."
            )
        x = self._values[unit.entry.name].to(now.device)
        memory.require(
            memory.COPIES_IN_FLIGHT * memory.whole_bytes(point, layout, x.dtype),
            x.device,
            f"Recomputing {point.name!r}",
            "It is computed whole before rows= and tokens= select from it, so use fewer rows "
            "(n_context, n_test) or columns.",
        )
        values = {name: value for name, value in self._values.items() if name in self._hooked}
        passed_on = {name: self._passed_on.get(name) for name in self._hooked if self._incl_bwd}
        return replay(unit.module, x, layout, point.name, values, passed_on, output_gradient)
