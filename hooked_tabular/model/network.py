"""The network itself: an embedding, blocks and a head, and the ways to run part of it."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import torch
from torch import nn

from hooked_tabular.components.block import Block
from hooked_tabular.components.sublayer import Frozen
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import HookedModule
from hooked_tabular.core.layout import Crop, Layout, Resid
from hooked_tabular.data.encoder import encode
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table, check_for_gradients
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.families import FAMILIES
from hooked_tabular.system import memory

SAVED_FOR_BACKWARD = tuple(
    f"hook_{name}" for name in ("in", "resid", "q", "k", "v", "z", "pre", "post")
)


class Network(HookedModule):
    """The modules of a family, with their hook points named."""

    blocks: Sequence[Block]
    """The last stage, which feeds the head."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.family = FAMILIES[cfg.family]
        self.embed = self.family.embed(cfg)
        stages = self.family.front_stages(cfg)
        stages["blocks"] = [self.family.block(cfg) for _ in range(cfg.n_layers)]
        self.stages = tuple(stages)
        for stage, blocks in stages.items():
            self.add_module(stage, nn.ModuleList(blocks))
        self.unembed = self.family.unembed(cfg)
        for name, point in self.points.items():
            owner = name.split(".")[0]
            stage = {"embed": self.stages[0], "unembed": "blocks"}.get(owner, owner)
            point.name, point.stage = name, getattr(point, "stage", stage)

    def blocks_of(self, stage: str) -> list[Block]:
        check_choice("stage", stage, self.stages)
        return list(getattr(self, stage))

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
            raise InputError(
                f"Expected a Table or Inputs, not a {type(table).__name__}. A model is not fitted: "
                "pass its training rows each time, as Table(X_train, y_train, X_test)."
            )
        elif table.encoding is not None:
            table.encoding.check_for(self.cfg)
        return table if table.x.device == self.device else table.to(self.device)

    def layouts(self, inputs: Table | Inputs) -> dict[str, Layout]:
        """The layout that each stage has for these inputs."""
        inputs = self.encode(inputs)
        n_classes = context_classes = None
        if self.cfg.task == "classification":
            n_classes = tuple(map(len, inputs.classes))
            self.cfg.check_classes(max(n_classes))
            context_classes = inputs.class_index(inputs.y_context)
        meaning, groups = inputs.encoding, self.embed.group(inputs)
        columns = meaning.columns if meaning else inputs.columns
        seen = set(chain.from_iterable(groups))
        layout = Layout(
            n_batch=len(inputs.x),
            n_context=inputs.n_context,
            n_test=inputs.n_test,
            columns=columns,
            token_columns=groups,
            row_ids=inputs.ids,
            n_classes=n_classes,
            classes=inputs.original_labels(inputs.classes[0]) if meaning and n_classes else None,
            context_classes=context_classes,
            member=meaning.member if meaning else None,
            dropped_columns=tuple(column for column in columns if column not in seen),
        )
        return {stage: self.embed.layout(stage, layout) for stage in self.stages}

    def forward(self, inputs: Table | Inputs, grad: bool = False) -> Output:
        """The head's output for each test row, without temperature."""
        return self.resume(*self.input_to_embed(inputs, grad), layer=0, grad=grad)

    def input_to_embed(self, inputs: Table | Inputs, grad: bool = False) -> tuple[Resid, Layout]:
        """The stream that enters `blocks.0`, after any earlier stages, and its layout."""
        check_for_gradients(inputs, grad)
        inputs = self.encode(inputs)
        layouts = self.layouts(inputs)
        with self.autograd(grad, inputs.x):
            self.require_memory(layouts, torch.is_grad_enabled())
            resid = self.embed(inputs, layouts[self.stages[0]])
            for layout, following in pairwise(layouts.values()):
                blocks = self.blocks_of(layout.stage)
                resid = _run_pruned(blocks, resid, layout, self.embed.needs(following), {})
                resid = self.embed.bridge(resid, inputs, following)
        return resid, layouts["blocks"]

    def run_blocks(
        self, resid: Resid, layout: Layout, layers: Iterable[int], grad: bool = False
    ) -> Resid:
        """Run any list of blocks of the layout's stage on a whole stream: skip, repeat or swap."""
        stack = self.blocks_of(layout.stage)
        blocks = [stack[self.check_layer(layer, layout.stage)] for layer in layers]
        stack[0].hook_resid_pre.check_shape(resid, layout)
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
        blocks = self.blocks_of("blocks")[self.check_layer(layer) :]
        with self.autograd(grad, resid):
            resid = _run_pruned(blocks, resid, layout, self.unembed.needs(layout), frozen or {})
            return self.unembed.decode(resid, layout)

    def check_layer(self, layer: int, stage: str = "blocks") -> int:
        """A block's number, which may count from the end, as a non-negative one."""
        n_layers = len(self.blocks_of(stage))
        if layer not in range(-n_layers, n_layers):
            raise InputError(f"There is no layer {layer!r}: the {stage} are 0 to {n_layers - 1}.")
        return int(layer) % n_layers

    def check_layers(self, layers: Iterable[int] | None, stage: str = "blocks") -> list[int]:
        """The chosen blocks' numbers in running order; all of them by default, and never none."""
        chosen = range(len(self.blocks_of(stage))) if layers is None else layers
        numbers = sorted({self.check_layer(layer, stage) for layer in chosen})
        if not numbers:
            raise InputError("layers is empty.")
        return numbers

    def require_memory(self, layouts: dict[str, Layout], grad: bool = False) -> None:
        """Refuse a run with these layouts, and the hooks now attached, if it would not fit."""
        whole = [p for p in self.points.values() if p.active or p.name.endswith("resid_pre")]
        sizes = {p.name: memory.whole_bytes(p, layouts[p.stage], self.dtype) for p in whole}
        advice = "Use fewer rows (n_context, n_test) or columns."
        largest = max(sizes, key=sizes.__getitem__)
        memory.require(
            memory.COPIES_IN_FLIGHT * sizes[largest],
            self.device,
            f"A run that holds the whole of {largest!r}",
            advice,
        )
        if grad:
            total = self.saved_for_backward(self, layouts)
            memory.require(total, self.device, "A run with gradients", advice)

    def saved_for_backward(self, part: HookedModule, layouts: dict[str, Layout]) -> int:
        """About the bytes that autograd keeps of a run through this model or one of its blocks."""
        saved = [p for p in part.points.values() if p.name.endswith(SAVED_FOR_BACKWARD)]
        return sum(memory.whole_bytes(p, layouts[p.stage], self.dtype) for p in saved)


def _run_pruned(
    blocks: Sequence[Block], resid: Resid, layout: Layout, keep: Crop, frozen: Frozen
) -> Resid:
    """Run the blocks in order, computing only what `keep` of the last one's output depends on."""
    keeps = [keep]
    for block in reversed(blocks[1:]):
        keeps.insert(0, block.crops(keeps[0], frozen)[0])
    unseen = False
    for block, needed in zip(blocks, keeps, strict=True):
        resid, unseen = block(resid, layout, needed, frozen, unseen), not block.hooked
    return resid
