"""`ActivationCache`: the activations of one run, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.core import names
from hooked_tabular.core.hooks import HookHandle, HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import HookNameError, InputError, nearest, some
from hooked_tabular.model.cache import decomposition
from hooked_tabular.model.cache.view import View
from hooked_tabular.model.network import Network
from hooked_tabular.system import memory

GRADIENT = "_grad"


class ActivationCache(Mapping[str, Tensor]):
    """Index it by full name, or as in `cache["pattern", 5, "sample_attn"]`.

    This class stores exactly the chosen points. After a run with `incl_bwd=True` and a
    backward pass from its output, each name also has its gradient, under `name + "_grad"`.
    """

    def __init__(
        self,
        model: Network,
        chosen: Iterable[str],
        layouts: Mapping[str, Layout],
        view: View,
        incl_bwd: bool,
    ) -> None:
        self._model = model
        self._points = {name: model.points[name] for name in chosen}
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
        view = self._view
        cuts = {"rows": view.rows, "tokens": view.tokens}
        kept = "".join(f", {axis}={cut!r}" for axis, cut in cuts.items() if cut is not None)
        return (
            f"ActivationCache of {len(self)} names, {self.nbytes / 1e6:,.1f} MB held{kept}\n"
            f"  such as {some(list(self)[:: max(1, len(self) // 2)][:3])}\n{self.layout}"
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
        blocks, n_blocks = self._model.blocks_of(stage), self._n_blocks(layer, stage)
        streams: dict[HookPoint, Tensor] = {}
        for block in blocks[:n_blocks]:
            between = [s.hook_resid for s in decomposition.stream_sublayers(block)[:-1] if incl_mid]
            streams |= self._fetch([block.hook_resid_pre, *between])
        ends = [block.hook_resid_pre for block in blocks] + [blocks[-1].hook_resid_post]
        streams |= self._fetch([ends[n_blocks]])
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

    def _n_blocks(self, layer: int | None, stage: str) -> int:
        n_blocks = len(self._model.blocks_of(stage))
        return n_blocks if layer in (None, n_blocks) else self._model.check_layer(layer, stage)

    def _decompose(
        self, layer: int | None, apply_ln: bool, by_head: bool, stage: str
    ) -> decomposition.Parts:
        blocks, n_blocks = self._model.blocks_of(stage), self._n_blocks(layer, stage)
        if apply_ln and (stage != "blocks" or n_blocks < len(blocks)):
            raise InputError(
                "apply_ln uses the head's norm, so it applies to the last stream only."
            )
        stream = blocks[0].hook_resid_pre
        n_parts = sum(
            getattr(s, "n_heads", 1) if by_head else 1
            for b in blocks[:n_blocks]
            for s in b.sublayers.values()
        )
        memory.require(
            2
            * n_parts
            * self._view.n_elements(stream, self._layouts[stage])
            * self._model.dtype.itemsize,
            torch.device(self._view.device or self._model.device),
            "This decomposition",
            'Make the cache with rows="test" and tokens="label".',
        )
        head = self._model.unembed if apply_ln else None
        return decomposition.decompose(blocks, n_blocks, head, self._fetch, self._edited(), by_head)

    def _fetch(self, points: Sequence[HookPoint]) -> dict[HookPoint, Tensor]:
        """The values at some points of one block."""
        return {point: self[point.name] for point in points}

    def _edited(self) -> set[str]:
        """The points that a user's hook may have changed."""
        raise InputError("A decomposition needs the whole cache: run without names_filter.")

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
        name = names.resolve(key, self._model.points)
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


def _stack(parts: Mapping[str, Tensor], return_labels: bool) -> Tensor | tuple[Tensor, list[str]]:
    stacked = torch.stack(list(parts.values()))
    return (stacked, list(parts)) if return_labels else stacked
