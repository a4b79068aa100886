"""The network itself: an embedding, blocks and a head, and the ways to run part of it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hooked_tabular.components.block import Block
from hooked_tabular.components.unembed import Output
from hooked_tabular.components.weights import seeded
from hooked_tabular.core import latents, names
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import HookedModule, HookPoint
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid
from hooked_tabular.core.run import Edit, HookList, Run
from hooked_tabular.data.encoder import encode
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table, check_for_gradients
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.families import family_of
from hooked_tabular.model import footprint
from hooked_tabular.system import memory


class Network(HookedModule):
    """The modules of a family, with their hook points named."""

    blocks: Sequence[Block]
    """The last stage, which feeds the head."""

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.family = family_of(cfg)
        with seeded(cfg.seed):
            self.embed = self.family.embed(cfg)
            stages = self.family.front_stages(cfg)
            stages["blocks"] = [self.family.block(cfg, layer) for layer in range(cfg.n_layers)]
            self.stages = tuple(stages)
            for stage, blocks in stages.items():
                self.add_module(stage, nn.ModuleList(blocks))
            self.unembed = self.family.unembed(cfg)
        self.to(torch.empty(0).device).eval()
        self.running_order()  # which names the points, and refuses a block that cannot run

    def stage_of(self, name: str) -> str:
        return self.stages[0] if name.startswith("embed.") else super().stage_of(name)

    def running_order(self) -> list[str]:
        """The names of all hook points. The embedding's come first."""
        embedding = [name for name in self.points if name.startswith("embed.")]
        blocks = [block for stage in self.stages for block in self.blocks_of(stage)]
        in_blocks = (name for block in blocks for name in block.running_order())
        order = [*embedding, *in_blocks, *self.unembed.running_order()]
        for site, point in latents.by_site(self.points).items():
            order = [name for name in order if name != point.name]
            order.insert(order.index(site), point.name)
        return order

    def depths(self) -> list[str]:
        """The names of the stream at each depth: each block's input, then the last one's output."""
        last = len(self.blocks) - 1
        return [
            *(f"blocks.{i}.hook_resid_pre" for i in range(last + 1)),
            f"blocks.{last}.hook_resid_post",
        ]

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
        if (most := self.embed.max_columns) is not None and len(inputs.columns) > most:
            raise InputError(
                f"The table has {len(inputs.columns)} columns, and this model takes at most {most}."
            )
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
            context_targets=None if n_classes else inputs.y_context.clone(),
            member=meaning.member if meaning else None,
            dropped_columns=tuple(column for column in columns if column not in seen),
        )
        return {stage: self.embed.layout(stage, layout) for stage in self.stages}

    def forward(self, inputs: Table | Inputs, grad: bool = False) -> Output:
        """The head's output for each test row, without temperature."""
        return self.complete(*self.start(inputs, grad=grad), grad)

    def input_to_embed(self, inputs: Table | Inputs, grad: bool = False) -> tuple[Resid, Layout]:
        """The stream that enters `blocks.0`, after any earlier stages, and its layout."""
        inputs, run = self.start(inputs, grad=grad)
        return self.embedded(inputs, run, grad), run.layout

    def run_blocks(
        self, resid: Resid, layout: Layout, layers: Iterable[int], grad: bool = False
    ) -> Resid:
        """Run any list of blocks of the layout's stage on a whole stream: skip, repeat or swap."""
        run = Run(layout.whole, self.points)
        layers = [self.check_layer(layer, layout.stage) for layer in layers]
        self.blocks_of(layout.stage)[0].hook_resid_pre.check_shape(resid, layout)
        return self.advance(resid, run, layers, grad)

    def resume(
        self,
        resid: Resid,
        layout: Layout,
        layer: int,
        frozen: Mapping[names.Name | HookPoint, Tensor] | None = None,
        grad: bool = False,
    ) -> Output:
        """Finish a run from the input of block `layer`, computing only what the head reads.

        `frozen` gives values by hook name. Given a `hook_out` or a `hook_write`, its sublayer or
        block does not run; the residual adds and the norms after it do.
        """
        run = Run(layout.whole, self.points)
        self.blocks[0].hook_resid_pre.check_shape(resid, layout)
        edits = {
            key.name if isinstance(key, HookPoint) else names.resolve(key, run.points): Edit(value)
            for key, value in (frozen or {}).items()
        }
        return self.finish(resid, run.with_edits(edits), self.check_layer(layer), grad)

    def start(
        self, inputs: Table | Inputs, fwd_hooks: HookList = (), grad: bool = False
    ) -> tuple[Inputs, Run]:
        """The encoded inputs, and a run on them with the model's hooks and then these."""
        check_for_gradients(inputs, grad)
        inputs = self.encode(inputs)
        run = Run(self.layouts(inputs)["blocks"], self.points)
        return inputs, run.with_hooks(fwd_hooks) if fwd_hooks else run

    def complete(self, inputs: Inputs, run: Run, grad: bool = False) -> Output:
        """Carry out a run from its inputs to its output."""
        return self.finish(self.embedded(inputs, run, grad), run, 0, grad)

    def embedded(self, inputs: Inputs, run: Run, grad: bool = False) -> Resid:
        """Carry out a run up to `blocks.0`."""
        layouts = self.layouts(inputs) if self.stages[1:] else {"blocks": run.layout}
        with run.autograd(grad, inputs.x):
            self.require_memory(layouts, torch.is_grad_enabled(), run)
            resid = self.embed(inputs, run.at(layouts[self.stages[0]]))
            for layout, following in pairwise(layouts.values()):
                resid = self.run_stage(resid, run.at(layout), self.embed.needs(following))
                resid = self.embed.bridge(resid, inputs, run.at(following))
        return resid

    def run_stage(self, resid: Resid, run: Run, keep: Crop) -> Resid:
        """Carry a run through a stage in front of `blocks`, for the part `keep` of its output."""
        blocks, n_passing = self.blocks_of(run.layout.stage), self.embed.n_passing(run.layout.stage)
        if not n_passing:
            return run_pruned(blocks, resid, run, keep)
        output = run_pruned(blocks, resid[:, :, n_passing:], run, WHOLE)
        return torch.cat([resid[:, :, :n_passing], output], dim=2)

    def advance(self, resid: Resid, run: Run, layers: Iterable[int], grad: bool = False) -> Resid:
        """Carry a run through these blocks of its stage, computing every position."""
        blocks = self.blocks_of(run.layout.stage)
        with run.autograd(grad, resid):
            for layer in layers:
                resid = blocks[layer](resid, run)
        return resid

    def finish(self, resid: Resid, run: Run, layer: int, grad: bool = False) -> Output:
        """Carry a run from the input of block `layer`, or of the head, to its output."""
        blocks = self.blocks_of("blocks")[layer:]
        with run.autograd(grad, resid):
            return self.unembed.decode(run_pruned(blocks, resid, run, self.unembed.needs(run)), run)

    def check_layer(self, layer: int, stage: str = "blocks") -> int:
        """A block's number, which may count from the end, as a non-negative one."""
        return names.check_layer(layer, len(self.blocks_of(stage)), stage)

    def check_layers(self, layers: Iterable[int] | None, stage: str = "blocks") -> list[int]:
        """The chosen blocks' numbers in running order; all of them by default, and never none."""
        chosen = range(len(self.blocks_of(stage))) if layers is None else layers
        numbers = sorted({self.check_layer(layer, stage) for layer in chosen})
        if not numbers:
            raise InputError("layers is empty.")
        return numbers

    def require_memory(
        self,
        layouts: Mapping[str, Layout],
        grad: bool = False,
        run: Run | None = None,
        held: int = 0,
        what: str = "A run",
        advice: str = memory.ADVICE,
    ) -> None:
        """Refuse a run with these layouts if it would not fit beside the `held` bytes it fills."""
        run = run or Run(layouts["blocks"], self.points)
        if grad:
            what += " with gradients"
        if sizes := {
            n: run.points[n].nbytes(layouts[run.points[n].stage], self.dtype)
            for n in sorted(run.seen)
        }:
            what += f", which computes the whole of {max(sizes, key=sizes.__getitem__)!r},"
        memory.require(
            held + footprint.run_bytes(self, layouts, run, grad), self.device, what, advice
        )


def run_pruned(blocks: Sequence[Block], resid: Resid, run: Run, keep: Crop) -> Resid:
    """Run the blocks in order, computing only what `keep` of the last one's output depends on."""
    keeps = [keep]
    for block in reversed(blocks[1:]):
        keeps.insert(0, block.crops(keeps[0], run)[0])
    unseen = False
    for block, needed in zip(blocks, keeps, strict=False):
        if run.recomputes:
            resid = checkpoint(block, resid, run, needed, use_reentrant=False)
        else:
            resid, unseen = block(resid, run, needed, unseen), not run.seen_in(block)
    return resid
