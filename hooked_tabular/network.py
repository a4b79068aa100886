"""The network itself: an embedding, blocks and a head, and the ways to run part of it."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import nn

from hooked_tabular import memory
from hooked_tabular.components.block import Block
from hooked_tabular.components.sublayer import Frozen
from hooked_tabular.components.unembed import Output
from hooked_tabular.config import ModelConfig
from hooked_tabular.data.encoding import encode
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.families import FAMILIES
from hooked_tabular.hooks import HookedModule
from hooked_tabular.layout import Layout, Resid


class Network(HookedModule):
    """The modules of a family, with their hook points named."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.family = FAMILIES[cfg.family]
        self.embed = self.family.embed(cfg)
        blocks = nn.ModuleList(self.family.block(cfg) for _ in range(cfg.n_layers))
        self.blocks = cast(list[Block], blocks)
        self.unembed = self.family.unembed(cfg)
        for name, point in self.points.items():
            point.name, point.stage = name, "blocks"

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def encode(self, table: Table | Inputs, like: Inputs | None = None) -> Inputs:
        """What the network sees of a table, on the model's device.

        The encoding is fitted on the context rows, or taken from `like`. `Inputs` pass through.
        """
        if isinstance(table, Table):
            table = encode(table, self.cfg, self.family.recipe(self.cfg), like)
        elif not isinstance(table, Inputs):
            raise InputError(f"Expected a Table or Inputs, not a {type(table).__name__}.")
        elif table.encoding is not None and table.encoding.task != self.cfg.task:
            raise InputError(
                f"These inputs were encoded for {table.encoding.task}, not for {self.cfg.task}."
            )
        return table if table.x.device == self.device else table.to(self.device)

    def layouts(self, inputs: Table | Inputs) -> dict[str, Layout]:
        """The layout that each stage has for these inputs."""
        inputs = self.encode(inputs)
        n_classes = None
        if self.cfg.task == "classification":
            n_classes = tuple(map(len, inputs.classes))
            self.cfg.check_classes(max(n_classes))
        layout = Layout(
            n_batch=len(inputs.x),
            n_context=inputs.n_context,
            n_test=inputs.n_test,
            columns=inputs.encoding.columns if inputs.encoding else inputs.columns,
            token_columns=self.embed.group(inputs.columns),
            row_ids=inputs.ids,
            n_classes=n_classes,
        )
        return {"blocks": layout}

    def forward(self, inputs: Table | Inputs, grad: bool = False) -> Output:
        """The head's output for each test row, without temperature."""
        return self.resume(*self.input_to_embed(inputs, grad), layer=0, grad=grad)

    def input_to_embed(self, inputs: Table | Inputs, grad: bool = False) -> tuple[Resid, Layout]:
        """The stream that enters `blocks.0`, and its layout."""
        inputs = self.encode(inputs)
        layouts = self.layouts(inputs)
        self._require_memory(layouts)
        with self.autograd(grad, inputs.x):
            return self.embed(inputs, layouts["blocks"]), layouts["blocks"]

    def run_blocks(
        self, resid: Resid, layout: Layout, layers: Iterable[int], grad: bool = False
    ) -> Resid:
        """Run any list of blocks on a whole stream: resume, skip, repeat or swap."""
        blocks = [self.blocks[self.check_layer(layer)] for layer in layers]
        self.unembed.hook_in.check_shape(resid, layout)
        with self.autograd(grad, resid):
            for block in blocks:
                resid = block(resid, layout)
        return resid

    def resume(
        self,
        resid: Resid,
        layout: Layout,
        layer: int,
        frozen: Frozen | None = None,
        grad: bool = False,
    ) -> Output:
        """Finish a run from the input of block `layer`, computing only what the head reads.

        `frozen` gives the values of `hook_out` and `hook_write` points. Their sublayers and blocks
        do not run; the residual adds and the norms after them do.
        """
        blocks = list(self.blocks)[self.check_layer(layer) :]
        keeps = [self.unembed.needs(layout)]
        for block in reversed(blocks[1:]):
            keeps.insert(0, block.crops(keeps[0], frozen or {})[0])
        with self.autograd(grad, resid):
            for block, keep in zip(blocks, keeps, strict=True):
                resid = block(resid, layout, keep, frozen)
            return self.unembed.decode(resid, layout)

    def check_layer(self, layer: int) -> int:
        """A block's number, which may count from the end, as a non-negative one."""
        n_layers = len(self.blocks)
        if layer not in range(-n_layers, n_layers):
            raise InputError(f"There is no layer {layer!r}: the blocks are 0 to {n_layers - 1}.")
        return int(layer) % n_layers

    def _require_memory(self, layouts: dict[str, Layout]) -> None:
        whole = [p for p in self.points.values() if p.active or p.name.endswith("resid_pre")]
        sizes = {p.name: memory.whole_bytes(p, layouts[p.stage], self.dtype) for p in whole}
        largest = max(sizes, key=sizes.__getitem__)
        memory.require(
            memory.COPIES_IN_FLIGHT * sizes[largest],
            self.device,
            f"A run that holds the whole of {largest!r}",
            "Use fewer rows (n_context, n_test) or columns.",
        )
