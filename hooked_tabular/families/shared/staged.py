"""What the models share that embed cells, then columns, then rows, and learn from row vectors."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import (
    FeatureAttention,
    InducingAttention,
    SampleAttention,
    TestReads,
)
from hooked_tabular.components.block import Block, ColumnBlock
from hooked_tabular.components.head_maps import HeadMap
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Embed, Family, Groups, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import Key

Role = Literal["inducing", "column", "row", "blocks"]
"""An attention by its place: a column block's first or second, a row block's, or in `blocks`."""

CLASSIFIER_TEMPERATURE = 0.9


@dataclass(kw_only=True)
class StagedConfig(ModelConfig):
    d_cell: int
    """The width of the column and row stages. `d_model` is `n_cls` of these."""
    n_cls: int
    n_inducing: int
    n_column_layers: int
    n_column_heads: int
    n_row_layers: int
    n_row_heads: int


Config = TypeVar("Config", bound=StagedConfig)


def read_sizes(fields: Fields) -> dict[str, int]:
    """The sizes, which these publishers name alike."""
    d_cell, n_cls, n_heads = (fields.take(n) for n in ("embed_dim", "row_num_cls", "icl_nhead"))
    return {
        "d_cell": d_cell,
        "n_cls": n_cls,
        "n_heads": n_heads,
        "d_model": d_cell * n_cls,
        "d_head": d_cell * n_cls // n_heads,
        "d_mlp": d_cell * n_cls * fields.take("ff_factor"),
        "n_layers": fields.take("icl_num_blocks"),
        "n_inducing": fields.take("col_num_inds"),
        "n_column_layers": fields.take("col_num_blocks"),
        "n_column_heads": fields.take("col_nhead"),
        "n_row_layers": fields.take("row_num_blocks"),
        "n_row_heads": fields.take("row_nhead"),
    }


class StagedEmbed(Embed):
    """Token j is made from the columns at j plus each of `offsets`, wrapping round.

    Labels are added to context rows: to each cell if there is a `label`, and to the row vector.
    """

    label: nn.Module
    row_label: nn.Module
    row_norm: nn.Module

    def __init__(self, cfg: StagedConfig, offsets: Sequence[int], labels_cells: bool) -> None:
        super().__init__()
        self.cfg, self.offsets, self.labels_cells = cfg, offsets, labels_cells
        self.cls = random_weight(cfg.n_cls, cfg.d_cell)
        self.hook_features = HookPoint("batch row feature_token d_model", d_model=cfg.d_cell)
        if labels_cells:
            self.hook_label = HookPoint("batch context_row d_model", d_model=cfg.d_cell)
        self.hook_row_label = HookPoint(
            "batch context_row d_model", stage="blocks", d_model=cfg.d_model
        )

    @abstractmethod
    def embed_features(self, inputs: Inputs) -> Resid: ...

    @abstractmethod
    def between(self, x: Resid, inputs: Inputs, stage: str) -> Resid:
        """What is done to a stage's output on its way into the column or row stage `stage`."""

    def group(self, inputs: Inputs) -> Groups:
        columns, n = inputs.columns, len(inputs.columns)
        return tuple(tuple(columns[(j + offset) % n] for offset in self.offsets) for j in range(n))

    def slots(self, x: Float[Tensor, "*row column"]) -> Float[Tensor, "*row token slot"]:
        return torch.stack([x.roll(-offset, dims=-1) for offset in self.offsets], dim=-1)

    def layout(self, stage: str, cells: Layout) -> Layout:
        if stage == "blocks":
            return replace(cells, stage=stage, token_columns=())
        n_cls = 0 if stage == "column_blocks" else self.cfg.n_cls
        n_inducing = self.cfg.n_inducing if stage.startswith("column") else 0
        return replace(cells, stage=stage, has_label=False, n_cls=n_cls, n_inducing=n_inducing)

    def needs(self, layout: Layout) -> Crop:
        return Crop(tokens=slice(0, self.cfg.n_cls)) if layout.stage == "blocks" else WHOLE

    def forward(self, inputs: Inputs, run: Run) -> Resid:
        x = self.hook_features(self.embed_features(inputs), run)
        if self.labels_cells:
            x = self._add_labels(x, self.label, self.hook_label, inputs, run)
        return x

    def bridge(self, x: Resid, inputs: Inputs, run: Run) -> Resid:
        layout = run.layout
        if layout.stage == "blocks":
            rows = self.row_norm(self.needs(layout)(x)).flatten(2)[:, :, None]
            return self._add_labels(rows, self.row_label, self.hook_row_label, inputs, run)
        x = self.between(x, inputs, layout.stage)
        if layout.stage == "row_blocks":
            x = torch.cat([self.cls.expand(*x.shape[:2], -1, -1), x], dim=2)
        return x

    def _add_labels(
        self, x: Resid, embed: nn.Module, hook: HookPoint, inputs: Inputs, run: Run
    ) -> Resid:
        labels = hook(embed(cells.context_labels(inputs, self.cfg).to(x)), run)
        return x + F.pad(labels, (0, 0, 0, run.layout.n_test))[:, :, None]


class StagedFamily(Family[Config], Reader[Config]):
    """Builds every stage from a style, the maps on each attention's heads, and a kind of MLP."""

    gated_mlp = False

    @abstractmethod
    def style(self, cfg: Config, d_model: int) -> Style: ...

    @abstractmethod
    def head_maps(
        self, cfg: Config, role: Role, n_heads: int, d_head: int
    ) -> dict[str, HeadMap]: ...

    def test_reads(self, cfg: Config) -> TestReads:
        return "same"

    def front_stages(self, cfg: Config) -> dict[str, list[Block]]:
        return {
            "column_blocks": [self._column_block(cfg) for _ in range(cfg.n_column_layers)],
            "row_blocks": [self._row_block(cfg) for _ in range(cfg.n_row_layers)],
        }

    def block(self, cfg: Config, layer: int) -> Block:
        style = replace(self.style(cfg, cfg.d_model), d_head=cfg.d_head)
        maps = self.head_maps(cfg, "blocks", cfg.n_heads, cfg.d_head)
        attention = SampleAttention(style, cfg.n_heads, maps, self.test_reads(cfg))
        return Block(cfg.d_model, sample_attn=attention, mlp=self._mlp(cfg, style))

    def recipe(self, cfg: Config) -> scaling.Recipe:
        steps = (
            partial(scaling.rescale_extremes, least=5e-5),  # below that, eps would swamp it
            scaling.impute_mean,
            partial(scaling.standardise, eps=1e-6),
            partial(scaling.clip, limit=cells.CELL_LIMIT),
            partial(scaling.soft_clip, sigmas=4.0, least_std=1e-6),
        )
        return scaling.Recipe(steps, target=scaling.standardise, unknown_category=-1)

    def _column_block(self, cfg: Config) -> Block:
        style, n_heads = self.style(cfg, cfg.d_cell), cfg.n_column_heads
        points = replace(style, rows="inducing")
        maps = partial(self.head_maps, cfg, n_heads=n_heads, d_head=cfg.d_cell // n_heads)
        return ColumnBlock(
            cfg.d_cell,
            cfg.n_inducing,
            inducing_attn=InducingAttention(points, n_heads, maps("inducing")),
            inducing_mlp=self._mlp(cfg, points),
            sample_attn=SampleAttention(style, n_heads, maps("column"), keys="inducing"),
            mlp=self._mlp(cfg, style),
        )

    def _row_block(self, cfg: Config) -> Block:
        style, n_heads = self.style(cfg, cfg.d_cell), cfg.n_row_heads
        maps = self.head_maps(cfg, "row", n_heads, cfg.d_cell // n_heads)
        attention = FeatureAttention(style, n_heads, maps)
        return Block(cfg.d_cell, feature_attn=attention, mlp=self._mlp(cfg, style))

    def _mlp(self, cfg: Config, style: Style) -> MLP:
        return MLP(style, style.d_model * cfg.d_mlp // cfg.d_model, self.gated_mlp)

    def layer_keys(self, source: str, attention: str, mlp: str, ours: Sequence[str]) -> list[Key]:
        """For `stage_keys`: one stored attention-and-MLP layer, given our names for the two."""
        raise NotImplementedError

    def stage_keys(
        self, cfg: Config, ours: Sequence[str], halves: tuple[str, str], **sources: str
    ) -> list[Key]:
        """Each stage's keys, given its stored prefix and the names of a column block's halves."""
        keys: list[Key] = []
        depths = {"column": cfg.n_column_layers, "row": cfg.n_row_layers, "blocks": cfg.n_layers}
        for stage, source in sources.items():
            kind = stage.split("_")[0]
            for i in range(depths[kind]):
                stored, block = f"{source}.blocks.{i}", f"{stage}.{i}"
                attention = f"{block}.{'feature' if kind == 'row' else 'sample'}_attn"
                if kind == "column":
                    keys.append(Key(f"{stored}.ind_vectors", [f"{block}.inducing"]))
                    inducing = f"{block}.inducing_attn", f"{block}.inducing_mlp"
                    keys += self.layer_keys(f"{stored}.{halves[0]}", *inducing, ours)
                    stored += f".{halves[1]}"
                elif kind == "row":
                    rope = f"{attention}.head_maps.rope.frequencies"
                    keys.append(Key(f"{source}.rope.freqs", [rope]))
                keys += self.layer_keys(stored, attention, f"{block}.mlp", ours)
        return keys
