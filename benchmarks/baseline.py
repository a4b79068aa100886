"""The baseline: plain hooks on the publisher's module, and one full pass for each intervention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hooked_tabular import HookedTabularTransformer, Inputs
from hooked_tabular.upstream.verify import reference_for

Edit = Callable[[Tensor], Tensor]
ATTEND = F.scaled_dot_product_attention
"""Torch's own, whatever `sharpened` has put in its place."""


class AcrossRows(TorchFunctionMode):
    """Edits the heads' outputs, `[…, head, row, d_head]`, of each attention to the context.

    Two of the publishers have no module at that point, so a module's hook cannot reach it.
    """

    def __init__(self, n_context: int, edit: Edit) -> None:
        super().__init__()
        self.n_context, self.edit = n_context, edit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        attends = func is ATTEND and args[1].shape[-2] == self.n_context
        return self.edit(result) if attends else result


class Baseline:
    def __init__(self, model: HookedTabularTransformer) -> None:
        self.reference = reference_for(model)
        self.reference.module.to(model.device)
        named = dict(self.reference.blocks())
        self.blocks = [named[f"blocks.{i}"] for i in range(model.cfg.n_layers)]

    @torch.no_grad()
    def forward(self, inputs: Inputs) -> Tensor:
        own = inputs.to(inputs.x.device, copy=True)  # some modules write to their inputs
        return self.reference.forward(own)[..., : len(inputs.classes[0])]

    def record(self, inputs: Inputs, layer: int) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """The output, the stream before and after one layer, and that layer's heads' outputs."""
        streams: list[Tensor] = []
        heads: list[Tensor] = []

        def keep(output: Any) -> None:
            streams.append(self.reference.as_resid("blocks", output, inputs).clone())

        with ExitStack() as hooks:
            for block in self.blocks[layer - 1 : layer + 1]:
                hooks.enter_context(self.reference.watch(block, keep))
            with self.heads(inputs, layer, lambda z: heads.append(z.clone()) or z):
                return self.forward(inputs), *streams, heads

    def with_stream(self, inputs: Inputs, layer: int, stream: Tensor) -> Tensor:
        """A pass in which this layer outputs the given stream."""

        def replace(module: nn.Module, args: Any, output: Any) -> Any:
            if self.reference.cfg.family == "mitra":  # two streams, with the label token first
                return stream.roll(1, dims=2).split([inputs.n_context, inputs.n_test], dim=1)
            self.reference.as_resid("blocks", output, inputs).copy_(stream)
            return output

        with self.blocks[layer].register_forward_hook(replace):
            return self.forward(inputs)

    def with_head(
        self, inputs: Inputs, layer: int, head: int, source: list[Tensor], test_only: bool
    ) -> Tensor:
        """A pass with one head's output taken from another run."""
        values = iter(source)

        def patch(z: Tensor) -> Tensor:
            n_queries, new = z.shape[-2], next(values)
            n_test = 0 if n_queries == inputs.n_context else inputs.n_test
            rows = slice(n_queries - n_test if test_only else 0, None)
            z[..., head, rows, :] = new[..., head, rows, :]
            return z

        with self.heads(inputs, layer, patch):
            return self.forward(inputs)

    @contextmanager
    def heads(self, inputs: Inputs, layer: int, edit: Edit) -> Iterator[None]:
        mode, block = AcrossRows(inputs.n_context, edit), self.blocks[layer]
        with (
            block.register_forward_pre_hook(lambda *_: mode.__enter__() and None),
            block.register_forward_hook(lambda *_: mode.__exit__(None, None, None)),
        ):
            yield
