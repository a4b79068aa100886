"""The family of models that a config alone describes, for training and for porting your own."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import FeatureAttention, SampleAttention, TestReads
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import ACTIVATIONS, MLP, Activation
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import BarDistribution, MeanOutput
from hooked_tabular.components.sublayer import Style, Sublayer
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import RESID_AXES, HookPoint
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.families.shared import cells, tabpfn
from hooked_tabular.families.shared.base import Embed, Family, Groups
from hooked_tabular.families.shared.grid import GridEmbed
from hooked_tabular.families.tabpfn_v2 import TabPFNv2Embed

SUBLAYERS = ("feature_attn", "sample_attn", "mlp")
SIZES = ("n_layers", "d_model", "n_heads", "d_head", "d_mlp", "d_out", "max_columns")
DEVIATION_EPS = 1e-8


@dataclass(kw_only=True)
class CustomConfig(ModelConfig):
    """An architecture of your own. Biases and norms default to those of torch's modules."""

    family = "custom"

    sublayers: tuple[str, ...] = SUBLAYERS
    """A block's sublayers in order. A second "mlp" is named `mlp2`, and so on."""
    norm: Literal["pre", "post", None] = "pre"
    """On what each sublayer reads, on the stream after its add, or nowhere."""
    final_norm: Literal[True, False, None] = None
    """Whether the head has a norm. By default a pre-norm model's has."""
    norm_kind: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_eps: float = 1e-5
    """What a norm adds to the variance."""
    norm_affine: bool = True
    """Whether a norm has a weight, and with `bias` a LayerNorm has a bias."""
    bias: bool = True
    """Whether the blocks have biases."""
    activation: Activation = "gelu"
    """That of the MLPs and the head: "gelu", "gelu_tanh", "relu" or "silu"."""
    gated_mlp: bool = False
    """Whether an MLP multiplies its activation by a second linear map."""
    test_reads: TestReads = "same"
    """The keys and values that test rows read: "same", "first head" or "own weights"."""
    decoder: Literal["mlp", "linear"] = "mlp"
    """The head: two layers with `d_mlp` neurons between them, or one."""

    columns_per_token: int | None = 1
    """Adjacent columns in each token, before a label token. None gives one token for each row."""
    max_columns: int = 100
    """With one token for each row, the width to which rows are padded with zeros."""
    embedding: Literal["linear", "tabpfn-v2"] = "linear"
    """TabPFN v2's flags missing cells and has column codes, and takes no option below."""
    column_codes: bool = False
    """Whether each feature token gets a random code, by which a model can tell columns apart."""
    standardise_cells: bool = False
    """Whether the network itself divides cells by the context's sample deviation, centred."""
    label_input: Literal["one-hot", "value"] = "one-hot"
    """What a class is embedded from. A regression target is always a value."""
    test_label: Literal["learned", "mean"] = "learned"
    """A test row's label: a learned vector, or the mean of the context's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.sublayers, str) or not self.sublayers:
            raise InputError(f"sublayers must be a list of names from {list(SUBLAYERS)}.")
        vars(self)["sublayers"] = tuple(self.sublayers)  # JSON gives a list
        for name in self.sublayers:
            check_choice("Each of sublayers", name, SUBLAYERS)
        for name, kind in get_type_hints(CustomConfig).items():
            if kind is bool or get_origin(kind) is Literal:
                check_choice(name, getattr(self, name), get_args(kind) or (True, False))
        for name in SIZES if self.columns_per_token is None else (*SIZES, "columns_per_token"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise InputError(f"{name} must be a positive whole number, not {size!r}.")
        if self.columns_per_token is None:
            self._refuse("One token for each row", "embedding", "column_codes")
            if "feature_attn" in self.sublayers:
                raise InputError(
                    "With one token for each row, feature_attn has nothing to mix. "
                    'Pass sublayers=("sample_attn", "mlp").'
                )
        if self.embedding == "tabpfn-v2":
            options = "column_codes", "standardise_cells", "label_input", "test_label"
            self._refuse("TabPFN v2's embedding", *options)
        if self.test_reads == "own weights" and self.bias:
            raise InputError('test_reads="own weights" needs bias=False.')

    def _refuse(self, what: str, *options: str) -> None:
        for name in options:
            if (value := getattr(self, name)) != getattr(CustomConfig, name):
                raise InputError(f"{what} cannot be combined with {name}={value!r}.")


Config = TypeVar("Config", bound=CustomConfig)


class LinearParts(nn.Module):
    """One linear map for the cells of a token, and one for a label."""

    cfg: Any

    def add_maps(self, n_cells: int) -> None:
        cfg = self.cfg
        self.one_hot = cfg.task == "classification" and cfg.label_input == "one-hot"
        self.features = nn.Linear(n_cells, cfg.d_model)
        self.label = nn.Linear(cfg.d_out if self.one_hot else 1, cfg.d_model)
        if cfg.test_label == "learned":
            self.unknown_label = random_weight(1, cfg.d_model)

    def embed_cells(self, inputs: Inputs) -> Resid:
        cells.refuse(~inputs.x.isfinite(), "missing or infinite cells")
        x = cells.precise(inputs.x, self.label.weight)
        slots = cells.adjacent_slots(x, self.features.in_features)
        if self.cfg.standardise_cells:
            centred, variance = cells.centre(slots, inputs.n_context)
            slots = centred / (cells.deviation(variance, 0) + DEVIATION_EPS)
            slots = slots.clamp(-cells.CELL_LIMIT, cells.CELL_LIMIT)
        return self.features(slots.to(self.label.weight))

    def embed_label(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        y = cells.context_labels(inputs, self.cfg) if self.one_hot else inputs.y_context[..., None]
        context = self.label(y.to(self.label.weight))
        learned = self.cfg.test_label == "learned"
        unknown = self.unknown_label if learned else context.mean(dim=1, keepdim=True)
        return cells.with_test_rows(context, unknown, inputs.n_test)


class CellEmbed(GridEmbed, LinearParts):
    """A token for each run of adjacent columns, and one for the label."""

    def __init__(self, cfg: CustomConfig, columns_per_token: int) -> None:
        super().__init__(cfg, cfg.column_codes)
        self.add_maps(columns_per_token)
        if cfg.column_codes:
            self.position = nn.Linear(max(1, cfg.d_model // 4), cfg.d_model)

    def group(self, inputs: Inputs) -> Groups:
        return cells.adjacent_names(inputs.columns, self.features.in_features)

    def embed_features(self, inputs: Inputs) -> Resid:
        return self.embed_cells(inputs)

    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        return self.embed_label(inputs)


class RowEmbed(Embed, LinearParts):
    """One token for each row: its embedded cells plus its label. It counts as the label token."""

    def __init__(self, cfg: CustomConfig) -> None:
        super().__init__()
        self.cfg, self.max_columns = cfg, cfg.max_columns
        self.add_maps(cfg.max_columns)
        self.hook_features = HookPoint(RESID_AXES, d_model=cfg.d_model)
        self.hook_label = HookPoint("batch row d_model", d_model=cfg.d_model)

    def group(self, inputs: Inputs) -> Groups:
        return (inputs.columns,)

    def layout(self, stage: str, cells: Layout) -> Layout:
        return replace(cells, stage=stage, token_columns=())

    def forward(self, inputs: Inputs, run: Run) -> Resid:
        features = self.hook_features(self.embed_cells(inputs), run)
        return features + self.hook_label(self.embed_label(inputs), run)[:, :, None]


class CustomFamily(Family[Config]):
    """Builds what a `CustomConfig` describes. Subclass it to change one part and keep the rest."""

    config_class: type[Any] = CustomConfig

    def embed(self, cfg: Config) -> Embed:
        if cfg.columns_per_token is None:
            return RowEmbed(cfg)
        if cfg.embedding == "tabpfn-v2":
            return TabPFNv2Embed(cfg, cfg.columns_per_token)
        return CellEmbed(cfg, cfg.columns_per_token)

    def norm(self, cfg: Config) -> NormStyle:
        """The kind of norm that the config describes."""
        bias = cfg.norm_affine and cfg.bias and cfg.norm_kind == "layer"
        return NormStyle(cfg.norm_kind, cfg.norm_eps, cfg.norm_affine, bias)

    def style(self, cfg: Config) -> Style:
        """The width, biases and norms that every sublayer has."""
        return Style(
            cfg.d_model,
            d_head=cfg.d_head,
            bias=cfg.bias,
            pre_norm=self.norm(cfg) if cfg.norm == "pre" else None,
            post_norm=self.norm(cfg) if cfg.norm == "post" else None,
        )

    def block(self, cfg: Config, layer: int) -> Block:
        style = self.style(cfg)
        build: dict[str, Callable[[], Sublayer]] = {
            "feature_attn": partial(FeatureAttention, style, cfg.n_heads),
            "sample_attn": partial(SampleAttention, style, cfg.n_heads, test_reads=cfg.test_reads),
            "mlp": partial(MLP, style, cfg.d_mlp, cfg.gated_mlp, cfg.activation),
        }
        sublayers, counts = {}, Counter[str]()
        for kind in cfg.sublayers:
            counts[kind] += 1
            sublayers[kind if counts[kind] == 1 else f"{kind}{counts[kind]}"] = build[kind]()
        return Block(cfg.d_model, **sublayers)

    def unembed(self, cfg: Config) -> Unembed:
        decoder: nn.Module = nn.Linear(cfg.d_model, cfg.d_out)
        if cfg.decoder == "mlp":
            decoder = nn.Sequential(
                nn.Linear(cfg.d_model, cfg.d_mlp),
                ACTIVATIONS[cfg.activation](),
                nn.Linear(cfg.d_mlp, cfg.d_out),
            )
        readout = MeanOutput() if cfg.d_out == 1 else BarDistribution(cfg.d_out)
        has_norm = cfg.norm == "pre" if cfg.final_norm is None else cfg.final_norm
        return Unembed(cfg, decoder, readout, self.norm(cfg) if has_norm else None)

    def recipe(self, cfg: Config) -> scaling.Recipe:
        if cfg.embedding == "tabpfn-v2":
            return tabpfn.recipe(cfg.task, "auto")
        return super().recipe(cfg)
