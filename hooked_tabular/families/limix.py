"""LimiX-2M and LimiX-16M: one token per row and pair of columns. One file holds both heads."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.kernels import ROW_AXIS, tiled
from hooked_tabular.components.mlp import MLP, two_layers
from hooked_tabular.components.readouts import MeanOutput
from hooked_tabular.components.sublayer import Style, Sublayer
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data import reshaping, scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Groups, Reader
from hooked_tabular.families.shared.grid import GridEmbed
from hooked_tabular.families.shared.keymap import (
    TRANSPOSE,
    Key,
    dense,
    fused_heads,
    same_modules,
    under,
)
from hooked_tabular.families.shared.limix_config import NORM, PAIR, LimiXConfig, read_config
from hooked_tabular.system.devices import in_float64

STD_FLOOR = 1e-20
MAX_EXPONENT = 9
BLURRED = 1e-3
"""In standard deviations. A column that rounding moves by more has no cell that is at a jump."""

# Each sublayer in running order, with its stored name.
ORDERS = {
    "smf": {
        "sample_attn": "sequence_attentions.0",
        "mlp": "mlp.0",
        "feature_attn": "feature_attentions.0",
    },
    "fmfmsm": {
        "feature_attn": "feature_attentions.0",
        "mlp": "mlp.0",
        "feature_attn2": "feature_attentions.1",
        "mlp2": "mlp.1",
        "sample_attn": "sequence_attentions.0",
        "mlp3": "mlp.2",
    },
}


class ScientificEmbed(nn.Module):
    """Embeds a number by Gaussians over its mantissa, gated by its sign and exponent.

    It jumps at zero and at every power of ten. Its parts keep their stored names.
    """

    sigma: Float[Tensor, ""]

    def __init__(self, d_model: int, n_kernels: int, d_digit: int) -> None:
        super().__init__()
        self.register_buffer("sigma", torch.ones(()))
        self.sign_embedding = nn.Embedding(2, d_digit)
        self.exp_sign_embedding = nn.Embedding(2, d_digit)
        self.exp_digit_embedding = nn.Embedding(MAX_EXPONENT + 1, d_digit)
        self.gate_mlp = two_layers(3 * d_digit, 4 * d_digit, 2 * n_kernels)
        self.norm = nn.LayerNorm(n_kernels)
        self.out_layer = nn.Linear(n_kernels, d_model)

    def forward(self, x: Float[Tensor, "*cell 1"]) -> Float[Tensor, "*cell d_model"]:
        size = in_float64(x).abs()
        exponent = size.detach().masked_fill(size == 0, 1).log10().floor()
        exponent = exponent.clamp(-MAX_EXPONENT, MAX_EXPONENT)
        mantissa = size / 10**exponent
        mantissa = mantissa if x.is_cpu else mantissa.to(x)
        centres = torch.linspace(
            0, 10, self.out_layer.in_features, dtype=mantissa.dtype, device=x.device
        )
        bumps = (-(mantissa - centres).square() / (2 * self.sigma.square())).exp()
        gate, shift = self._gates()
        case = (x < 0).long()[..., 0], (exponent + MAX_EXPONENT).long()[..., 0].to(x.device)
        return self.out_layer(self.norm(bumps.to(gate) * gate[case] + shift[case]))

    def _gates(
        self,
    ) -> tuple[Float[Tensor, "sign exponent kernel"], Float[Tensor, "sign exponent kernel"]]:
        """There are only 38 signs and exponents, so their gates are computed once, not per cell."""
        device = self.sigma.device
        exponents = torch.arange(-MAX_EXPONENT, MAX_EXPONENT + 1, device=device)
        sign, exponent = torch.meshgrid(torch.arange(2, device=device), exponents, indexing="ij")
        parts = (
            self.sign_embedding(sign),
            self.exp_sign_embedding((exponent < 0).long()),
            self.exp_digit_embedding(exponent.abs()),
        )
        gate, shift = self.gate_mlp(torch.cat(parts, dim=-1)).chunk(2, dim=-1)
        return gate.sigmoid(), shift.tanh()


def _settle_jumps(z: cells.Slots, x: cells.Slots, gain: cells.Slots, n_context: int) -> cells.Slots:
    """Put cells that standardise to 0 or a power of ten, but for rounding, exactly there.

    Otherwise the order of the rows and the column's unit would decide their side of the jump.
    """
    mean, std, rounding = cells.exact_moments(x, n_context)
    gain = in_float64(gain)
    exact = gain * (in_float64(x.detach()) - mean) / std
    reach = gain * rounding / std * (1 + exact.abs())
    power = exact.sign() * 10 ** exact.abs().log10().round().clamp(-2, 1)
    jump = torch.where(exact.abs() < reach, 0, power)
    near = ((exact - jump).abs() < reach) & (reach < BLURRED)
    return torch.where(near.to(z.device), jump.to(z), z)


def _normed(d_in: int, d_out: int) -> tuple[nn.Module, nn.Module]:
    return nn.Linear(d_in, d_out), nn.LayerNorm(d_out)


class LimiXEmbed(GridEmbed):
    def __init__(self, cfg: LimiXConfig) -> None:
        super().__init__(cfg, cfg.column_codes)
        d_model, half, self.clips_outliers = cfg.d_model, cfg.d_model // 2, cfg.clips_outliers
        self.rounds_labels = cfg.rounds_labels
        self.number: nn.Module
        if cfg.n_kernels and cfg.d_digit:
            self.number = ScientificEmbed(d_model, cfg.n_kernels, cfg.d_digit)
        else:
            self.number = nn.Sequential(
                *_normed(1, half), nn.ReLU(), *_normed(half, d_model), nn.ReLU()
            )
        self.missing = random_weight(d_model)
        self.fuse = nn.Sequential(
            *_normed(PAIR * d_model, d_model), nn.ReLU(), *_normed(d_model, d_model)
        )
        if cfg.column_codes:
            self.position = nn.Linear(d_model // 4, d_model)
        if cfg.task == "classification":
            self.label = nn.Linear(cfg.d_out, d_model, bias=False)
            self.unknown_label = random_weight(1, d_model)
        else:
            self.label = nn.Linear(2, d_model)

    def group(self, inputs: Inputs) -> Groups:
        return cells.adjacent_names(inputs.columns, PAIR)

    def embed_features(self, inputs: Inputs) -> Resid:
        cells.refuse(inputs.x.isinf(), "infinite cells")
        n_context = inputs.n_context
        # In float32 and in upstream's order: a cell near the mean is embedded by its last digits.
        slots = cells.adjacent_slots(inputs.x.float(), PAIR)
        x = cells.impute(slots, n_context)
        if self.clips_outliers:
            flat = x.flatten(2)
            x = scaling.soft_clip(flat[:, :n_context], sigmas=4.0)(flat).view_as(x)
        centred, variance = cells.centre(x, n_context)
        # A constant column is divided by next to nothing, which would overflow its gradient.
        centred = torch.where(variance > 0, centred, centred.detach())
        z = centred / (cells.deviation(variance, float(n_context == 1)) + STD_FLOOR)
        z = z.clamp(-cells.CELL_LIMIT, cells.CELL_LIMIT)
        gain = cells.group_gain(z)
        jumps = isinstance(self.number, ScientificEmbed) and n_context > 2  # two sum in one way
        x = _settle_jumps(z * gain, x, gain, n_context) if jumps else z * gain
        return tiled(self._embed_slots, ROW_AXIS, x, slots.isnan(), growth=len(self.missing))

    def _embed_slots(self, x: cells.Slots, missing: cells.Slots) -> Resid:
        x = x[..., None]
        numbers = self.number(x if isinstance(self.number, ScientificEmbed) else x.to(self.missing))
        return self.fuse(torch.where(missing[..., None], self.missing, numbers).flatten(-2))

    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        if self.cfg.task == "classification":
            context = self.label(cells.context_labels(inputs, self.cfg).to(self.missing))
            labels = cells.with_test_rows(context, self.unknown_label, inputs.n_test)
        else:
            flagged = cells.flagged_labels(inputs.y_context.float(), inputs.n_test)
            labels = self.label(flagged.to(self.missing))
        return labels.half().to(labels.dtype) if self.rounds_labels else labels

    def draw_codes(
        self, n_tokens: int, generator: torch.Generator
    ) -> Float[Tensor, "token d_code"]:
        """Upstream draws a normal matrix, then replaces it with an orthogonal one."""
        return nn.init.orthogonal_(super().draw_codes(n_tokens, generator), generator=generator)


class LimiX(Family[LimiXConfig], Reader[LimiXConfig]):
    config_class = LimiXConfig

    def embed(self, cfg: LimiXConfig) -> Embed:
        return LimiXEmbed(cfg)

    def block(self, cfg: LimiXConfig, layer: int) -> Block:
        style = (
            Style(cfg.d_model, pre_norm=NORM, d_head=cfg.d_head)
            if cfg.pre_norm
            else Style(cfg.d_model, post_norm=NORM, d_head=cfg.d_head)
        )
        makers: dict[str, Callable[[], Sublayer]] = {
            "sample_attn": lambda: SampleAttention(style, cfg.n_heads, test_reads=cfg.test_reads),
            "feature_attn": lambda: FeatureAttention(style, cfg.n_heads),
            "mlp": lambda: MLP(style, cfg.d_mlp),
        }
        return Block(
            cfg.d_model, **{name: makers[name.rstrip("23")]() for name in ORDERS[cfg.order]}
        )

    def unembed(self, cfg: LimiXConfig) -> Unembed:
        if cfg.task == "classification":
            decoder = two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out)
        else:
            decoder = nn.Sequential(
                *_normed(cfg.d_model, cfg.d_mlp), nn.GELU(), nn.Linear(cfg.d_mlp, 1)
            )
        return Unembed(cfg, decoder, MeanOutput(), NORM if cfg.pre_norm else None)

    def recipe(self, cfg: LimiXConfig) -> scaling.Recipe:
        steps: tuple[scaling.Step, ...] = (
            scaling.infinite_as_missing,
            scaling.neutralise_single_values,
            *reshaping.steps(cfg.column_transform),
            scaling.remove_large_offsets,
        )
        return scaling.Recipe(steps, scaling.standardise, reads_gaps=True)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return "encoder_x.0.mask_embedding" in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> LimiXConfig:
        return read_config(checkpoint.config, task)

    def keys(self, cfg: LimiXConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        head, other = ("cls", "reg") if cfg.task == "classification" else ("reg", "cls")
        keys = [
            Key(name, []) for name in stored if name.startswith((f"{other}_y_", "feature_decoder."))
        ]
        keys.append(Key("encoder_x.0.mask_embedding", ["embed.missing"]))
        modules = {
            "encoder_x.0.numeric_mlp": "embed.number",
            "encoder_x.0.fusion_network": "embed.fuse",
            "feature_positional_embedding": "embed.position",
            f"{head}_y_decoder": "unembed.decoder",
        }
        if head == "cls":
            keys.append(
                Key("cls_y_encoder.2.y_embedding.weight", ["embed.label.weight"], TRANSPOSE)
            )
            keys.append(Key("cls_y_encoder.2.y_mask.weight", ["embed.unknown_label"]))
        else:
            modules["reg_y_encoder.1.layer"] = "embed.label"
        sublayers = ORDERS[cfg.order]
        if cfg.test_reads == "own weights":
            sublayers = sublayers | {"sample_attn.test": "sequence_attentions.1"}
        for i in range(cfg.n_layers):
            for name, source in sublayers.items():
                within = MLP_KEYS if name.startswith("mlp") else ATTENTION_KEYS
                keys += under(
                    f"transformer_encoder.layers.{i}.{source}.", f"blocks.{i}.{name}.", within
                )
        return keys + same_modules(modules, ours)


MLP_KEYS = (*dense("mlp.0", "W_in"), *dense("mlp.2", "W_out"))
ATTENTION_KEYS = fused_heads("qkv_proj_weight", "out_proj_weight")
