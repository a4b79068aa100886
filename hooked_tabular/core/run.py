"""`Run`: all that belongs to one pass through a model, and that no other pass can see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.core import latents, names
from hooked_tabular.core.hooks import Hook, HookedModule, HookFunction, HookPoint, Recorder
from hooked_tabular.core.layout import WHOLE, Crop, Layout
from hooked_tabular.errors import HookError, InputError

HookList = Iterable[tuple[names.NamesFilter, HookFunction]]
Values = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Edit:
    """A value that takes an activation's place, after any hooks there.

    Args:
        value: It broadcasts against the activation.
        mask: Where the value goes; everywhere by default. It broadcasts too. Numbers in place of
            booleans blend: 0 keeps the activation, and 1 takes the value.
    """

    value: Tensor
    mask: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        value = self.value.to(x)
        if self.mask is None:
            return value.expand_as(x).contiguous()
        mask = self.mask.to(x.device, non_blocking=True)
        return (
            torch.where(mask, value, x) if mask.dtype == torch.bool else x.lerp(value, mask.to(x))
        )


class Run:
    """A layout, with the hooks, edits and recorders of one pass, each by its point's name.

    It starts with what is attached to the points. It never changes: each method gives a new run.
    """

    row_bias: Tensor | None = None
    """`[batch, context_row]`, added to every attention score that has that row as its key."""
    kept: Mapping[str, tuple[Tensor, ...]] = {}
    """In a run of test rows alone: by a module's path, what it kept of the context."""
    recomputes: bool = False
    """Whether autograd keeps only each block's input, and runs the block again on its way back."""

    def __init__(self, layout: Layout, points: Mapping[str, HookPoint], bare: bool = False) -> None:
        """With `bare`, what is attached to the points is left out."""
        self.layout, self.points = layout, points
        attached = [] if bare else [(n, h) for n, p in points.items() for h in tuple(p.handles)]
        self.fwd_hooks, self.bwd_hooks, self.recorders = (
            _extended({}, ((name, h.function) for name, h in attached if h.use == use))
            for use in ("fwd", "bwd", "record")
        )
        self.latents = {} if bare else latents.by_site(points)
        self.edits: Mapping[str, Edit] = {}
        self._index()

    def at(self, layout: Layout) -> Run:
        """The same run in another stage, or on another batch."""
        run = copy(self)
        run.layout = layout
        return run

    def with_hooks(self, fwd_hooks: HookList = (), bwd_hooks: HookList = ()) -> Run:
        return self._but(
            fwd_hooks=_extended(self.fwd_hooks, named_hooks(fwd_hooks, self.points)),
            bwd_hooks=_extended(self.bwd_hooks, named_hooks(bwd_hooks, self.points)),
        )

    def with_edits(self, edits: Mapping[str, Edit]) -> Run:
        return self._but(edits={**self.edits, **edits}) if edits else self

    def with_recorder(self, at: Iterable[str], recorder: Recorder) -> Run:
        return self._but(recorders=_extended(self.recorders, ((name, recorder) for name in at)))

    def with_row_bias(self, bias: Tensor) -> Run:
        return self._but(row_bias=bias)

    def with_kept(self, kept: Mapping[str, tuple[Tensor, ...]]) -> Run:
        return self._but(kept=kept)

    def recomputing(self) -> Run:
        return self._but(recomputes=True)

    def recording(self, at: Iterable[str], crop: Crop = WHOLE) -> tuple[Run, Values]:
        """A run, and a dictionary that it fills. The tensors in it must not be written to."""
        values: Values = {}

        def keep(before: Tensor, after: Tensor, point: HookPoint) -> None:
            values[point.name] = after if crop == WHOLE else crop(after).clone()

        return self.with_recorder(at, keep), values

    def sees(self, point: HookPoint) -> bool:
        """Whether the point must be computed whole, so that no shortcut may bypass it."""
        return point.name in self.seen

    def seen_in(self, module: HookedModule) -> Sequence[str]:
        """The points in a module that it `sees`, by their paths from that module."""
        return self._seen_in.get(module.path, ())

    def given(self, point: HookPoint) -> Tensor | None:
        """An output that an edit replaces whole, so that what would make it need not run."""
        return self._given.get(point.name)

    def autograd(self, asked: bool, x: Tensor) -> torch.set_grad_enabled:
        """Autograd on if it was asked for, or implied by backward hooks or by `x`; else off."""
        if asked:
            require_gradients()
        implied = x.requires_grad or bool(self.bwd_hooks)
        return torch.set_grad_enabled(asked or (implied and torch.is_grad_enabled()))

    def visit(self, point: HookPoint, x: Tensor, read: Tensor | None = None) -> Tensor:
        """What becomes of an activation: hooks, a dictionary, the edit; then recorders see it."""
        name, point = point.name, point.in_run(self.layout)
        before = x = _own_node(x)
        for hook in self.fwd_hooks.get(name, ()):
            x = _apply(hook, point, x)
        if name in self._rewritten:
            x = self.latents[name].rewrite(x, read, self)
        if name in self.edits:
            x = self.edits[name](x)
        x = _own_node(x)
        if x.requires_grad:
            for hook in self.bwd_hooks.get(name, ()):
                x.register_hook(partial(_apply, hook, point))
        for recorder in self.recorders.get(name, ()):
            recorder(before, x, point)
        return x

    def _but(self, **changes: object) -> Run:
        run = copy(self)
        vars(run).update(changes)
        run._index()
        return run

    def _index(self) -> None:
        recorded = {module for name in self.recorders for module, _ in _splits(name)}
        self._given = {
            name: edit.value
            for name, edit in self.edits.items()
            if edit.mask is None
            and self.points[name].kind == "output"
            and name.rpartition(".")[0] not in recorded
        }
        edited = self.edits.keys() - self._given.keys()
        self.seen = {*self.fwd_hooks, *self.bwd_hooks, *self.recorders, *edited}
        # A dictionary that keeps its error changes nothing, so it runs only if it is looked at.
        self._rewritten = {
            site for site, point in self.latents.items() if self.sees(point) or not point.keep_error
        }
        self.seen |= self._rewritten
        self.active = self.seen | self._given.keys()
        self._seen_in = _extended({}, (split for name in self.seen for split in _splits(name)))


def named_hooks(pairs: HookList, points: Mapping[str, HookPoint]) -> Iterator[tuple[str, Hook]]:
    """Each `(name or filter, function)` pair as a hook for every point that it names."""
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise HookError(f"Hooks are a list of (name, function) pairs; got {pair!r}.")
        hook = Hook(pair[1])
        yield from ((name, hook) for name in names.select(pair[0], points))


def require_gradients() -> None:
    if torch.is_inference_mode_enabled():
        raise InputError("This needs gradients, and torch.inference_mode() has none. Leave it.")


def _extended(lists: Mapping[str, tuple], items: Iterable[tuple[str, Any]]) -> dict[str, tuple]:
    extended = dict(lists)
    for key, item in items:
        extended[key] = (*extended.get(key, ()), item)
    return extended


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each module above a point, with the point's path from it."""
    parts = name.split(".")
    return ((".".join(parts[:i]), ".".join(parts[i:])) for i in range(1, len(parts)))


def _apply(hook: Hook, point: HookPoint, x: Tensor) -> Tensor:
    own = x.clone(memory_format=torch.contiguous_format)
    result = hook(own, point)
    if result is None:
        result = own
    if not isinstance(result, Tensor):
        raise HookError(
            f"The hook on {point.name!r} returned a {type(result).__name__}; "
            "it must return a tensor or None."
        )
    point.check_shape(result, point.layout)
    # A copy, because the hook may hold on to its tensor and write to it later.
    return result.to(x, copy=True)


def _own_node(x: Tensor) -> Tensor:
    """Give `x` a place of its own in the graph, so that its gradient is this point's alone."""
    if not torch.is_grad_enabled():
        return x
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
