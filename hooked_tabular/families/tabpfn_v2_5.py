"""TabPFN 2.5 and 2.6: version 2 with thinking rows, groups of three and fixed column codes."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.mlp import two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import Task
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.families.shared import cells, tabpfn
from hooked_tabular.families.shared.base import Checkpoint, Embed, Groups
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.tabpfn_v2 import TabPFNv2Config, TabPFNv2Embed, TabPFNv2Line

PACKAGED_CODES = (2000, 48)
"""The shape of the column codes that ship in the publisher's package, and in no checkpoint."""
CODE_SEED = 42


@dataclass(kw_only=True)
class TabPFNv25Config(TabPFNv2Config):
    family = "tabpfn-v2.5"

    n_thinking: int
    d_encoder: int | None
    """The hidden width of the cells' embedding, or None if it is linear."""
    rms_norm: bool
    """As in 2.6."""
    clip_sigmas: float | str | None


class TabPFNv25Embed(TabPFNv2Embed):
    """Constant columns get no token."""

    packaged_codes: Float[Tensor, "token d_code"] | None

    def __init__(self, cfg: TabPFNv25Config) -> None:
        super().__init__(cfg, cfg.columns_per_token, cfg.n_thinking)
        if cfg.d_encoder:
            self.features = two_layers(2 * self.group_size, cfg.d_encoder, cfg.d_model, bias=False)
        fits = self.position.in_features == PACKAGED_CODES[1]
        self.register_buffer(
            "packaged_codes", random_weight(*PACKAGED_CODES).data if fits else None
        )

    def group(self, inputs: Inputs) -> Groups:
        columns = inputs.columns
        return cells.adjacent_names([columns[i] for i in _varying(inputs.x)], self.group_size)

    def slots(self, x: Float[Tensor, "batch row column"]) -> cells.Slots:
        return cells.adjacent_slots(x[:, :, _varying(x)], self.group_size)

    def class_codes(
        self, y: Float[Tensor, "batch context_row"], inputs: Inputs
    ) -> Float[Tensor, "batch row 2"]:
        """A test row gets the context's mean, rounded up."""
        return cells.flagged_labels(inputs.class_index(y).to(y), inputs.n_test).ceil()

    def draw_codes(
        self, n_tokens: int, generator: torch.Generator
    ) -> Float[Tensor, "token d_code"]:
        drawn, packaged = super().draw_codes(n_tokens, generator), self.packaged_codes
        if packaged is None:
            return drawn
        return torch.cat([packaged[:n_tokens], drawn[len(packaged) :].to(packaged)])


def _varying(x: Float[Tensor, "batch row column"]) -> list[int]:
    if x.is_meta:
        return list(range(x.shape[-1]))
    varies = cells.varies(x)[:, 0]
    cells.refuse(~varies.any(dim=-1), "a table whose columns are all constant")
    if (varies != varies[0]).any():
        raise InputError(
            "This network gives constant columns no token, and the tables of this batch differ in "
            "which are constant. Run them one at a time."
        )
    return varies[0].nonzero()[:, 0].tolist()


class TabPFNv25(TabPFNv2Line[TabPFNv25Config]):
    config_class = TabPFNv25Config

    def embed(self, cfg: TabPFNv25Config) -> Embed:
        return TabPFNv25Embed(cfg)

    def norm(self, cfg: TabPFNv25Config) -> NormStyle:
        return tabpfn.RMS_NORM if cfg.rms_norm else NormStyle()

    def recipe(self, cfg: TabPFNv25Config) -> scaling.Recipe:
        return tabpfn.recipe(cfg.task, cfg.clip_sigmas, cfg.column_transform)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.architecture in ("base", "tabpfn_v2_5", "tabpfn_v2_6")

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabPFNv25Config:
        fields, rms_norm = Fields(checkpoint.config), checkpoint.architecture == "tabpfn_v2_6"
        if rms_norm:
            fields.fix(layernorm_type="rmsnorm", layernorm_elementwise_affine=True)
        linear = fields.choose("encoder_type", "linear", "mlp") == "linear"
        sizes = self.read_sizes(checkpoint, 2, nlayers=24, nhead=3, features_per_group=3)
        return TabPFNv25Config(
            seed=CODE_SEED,
            n_thinking=fields.take("num_thinking_rows", 64),
            d_encoder=None if linear else fields.take("encoder_mlp_hidden_dim", 1024),
            rms_norm=rms_norm,
            column_transform=tabpfn.column_transform(checkpoint, sizes["task"], "2.5"),
            **tabpfn.settings(checkpoint),
            **sizes,
        )
