"""LimiX's config, and reading it from a file of either form.

The publisher's code was rewritten in 2026, and each form of file loads only in the code of its
time. We compute what that code does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hooked_tabular.components.attention import TestReads
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared.fields import Fields

PAIR = 2
CLASSIFIER_TEMPERATURE = 0.9
REGRESSOR_TRANSFORM = "quantile_uni"
"""The first member's: scikit-learn's uniform quantiles, one for every five rows."""
NORM = NormStyle()

LAYER_SWITCHES = {
    "activation": "gelu",
    "layer_norm_eps": NORM.eps,
    "self_share_all_kv_heads": False,
    "seq_attn_serial": False,
    "mlp_use_residual": False,
}
CURRENT_SWITCHES = {
    "tf_mlp_layer_type": "normal",
    "tf_mlp_use_bias": False,
    "tf_attention_layer_type": "original",
    "tf_norm_type": "layer_norm",
    "tf_layer_norm_use_elementwise_affine": False,
    "use_rmsnorm": False,
    "encoder_out_norm_use_affine": False,
    "use_shared_encoder": False,
    "disable_test_use_train_first_head": False,
    "mask_feature_embedding_type": "mask_embedding",
    "enable_mask_feature_pred": True,  # without it, the network is not told of gaps
    "enable_classification_y_pred": True,
    "enable_regression_y_pred": True,
    "cls_y_decoder_type": "original",
    "reg_y_mse_decoder_type": "original",
    "num_target_tokens": 0,
    "cls_random_mapping": False,  # read by the publisher's predictor, not by its loader
}
WITHOUT_EFFECT = (
    # Training and placement.
    *("dropout", "tf_mlp_dropout", "decoder_dropout", "init_seed_dict", "init_seed_mlp_mode"),
    *("recompute_attn", "layer_recompute", "layer_recompute_start_layer"),
    *("device", "dtype", "deterministic", "profile_stage"),
    # Outputs other than the prediction.
    *("mask_prediction", "feature_mse_decoder_type"),
    *("feature_emb_layer", "reg_y_emb_layer", "cls_y_emb_layer"),
    # Read only by the kinds of MLP, attention and head that the switches above refuse.
    *("tf_mlp_activation_fuction", "tf_mlp_hidden_size_ratio"),
    *("tf_attention_use_bias", "seq_att_kv_num_heads"),
    *("decoder_hidden_dim", "cls_y_decoder_mlp_pattern"),
)


@dataclass(kw_only=True)
class LimiXConfig(ModelConfig):
    family = "limix"

    order: str
    pre_norm: bool
    test_reads: TestReads
    column_codes: bool
    clips_outliers: bool
    n_kernels: int | None
    """None: each number goes through an MLP. Otherwise through this many Gaussians."""
    d_digit: int | None
    rounds_labels: bool = True
    """Whether embedded labels are rounded to half precision, even in a float32 run."""
    column_transform: str | None = None
    """What the publisher's ensemble member does to each column, by the `tabpfn` package's name."""


def is_current(config: Mapping[str, Any]) -> bool:
    return "model_structure_config" in config


def read_config(config: Mapping[str, Any], task: Task | None) -> LimiXConfig:
    """A switch that is absent has the value that upstream's loader gives it."""
    fields, classify, current = Fields(config), task == "classification", is_current(config)
    _check_version(fields.take("arch_version", None))
    if task is None:
        raise CheckpointError('it holds both heads, so pass task="classification" or "regression"')
    d_model, n_heads = fields.take("embed_dim"), fields.take("nhead")
    n_classes = fields.section("decoder_config").take("num_classes")
    _check_label_embedding(fields.section("encoder_config_y"), d_model, n_classes)
    removes_outliers = _read_preprocessing(fields.section("preprocess_config_x"))
    isolated = fields.take("seq_attn_isolated", False)
    first_head = fields.take("cross_share_all_kv_heads", True)
    if isolated and first_head:
        raise CheckpointError("seq_attn_isolated with cross_share_all_kv_heads is not implemented")
    codes = fields.choose("feature_positional_embedding_type", "subortho", "none", None)
    n_kernels, d_digit = _read_number_embedding(fields.section("encoder_config_x"), d_model)
    if current:  # each layer has its own order, which overrides the file's
        layers = config["model_structure_config"]["layers"]
        fields.ignore("layer_arch")
        order = Fields(layers[0]).choose("arch", "fmfmsm", "smf")
    else:
        order = fields.choose("layer_arch", "fmfmsm", "smf")
    cfg = LimiXConfig(
        task=task,
        n_layers=fields.take("nlayers"),
        d_model=d_model,
        n_heads=n_heads,
        d_head=d_model // n_heads,
        d_mlp=fields.take("hid_dim"),
        d_out=n_classes if classify else 1,
        temperature=CLASSIFIER_TEMPERATURE if classify else 1.0,
        order=order,
        pre_norm=fields.take("pre_norm", True),
        test_reads="own weights" if isolated else "first head" if first_head else "same",
        column_codes=codes == "subortho",
        clips_outliers=removes_outliers and not current,  # the current code ignores the switch
        n_kernels=n_kernels,
        d_digit=d_digit,
        rounds_labels=not current,
        column_transform=None if classify else REGRESSOR_TRANSFORM,
    )
    if current:
        _check_layers(fields.section("model_structure_config"), cfg)
    fields.fix(features_per_group=PAIR, **LAYER_SWITCHES, **CURRENT_SWITCHES)
    fields.choose("num_buckets", 0, 1)
    fields.ignore(*WITHOUT_EFFECT)
    fields.finish()
    return cfg


def _check_version(version: str | float | None) -> None:
    """Upstream chooses its network by this. A file that gives none is of the first version."""
    if version and str(version).lstrip("vV").partition(".")[0] not in ("0", "1"):
        raise CheckpointError(
            f"its config has arch_version={version!r}, and LimiX-2 and later are not implemented"
        )


def _check_layers(structure: Fields, cfg: LimiXConfig) -> None:
    """All must be alike. One that does not say is post-norm, whatever the rest of the file says."""
    structure.fix(nlayers=cfg.n_layers)
    for layer in structure.take("layers"):
        fields = Fields({"pre_norm": False, **layer})
        fields.fix(emsize=cfg.d_model, nhead=cfg.n_heads, hid_dim=cfg.d_mlp, arch=cfg.order)
        fields.fix(pre_norm=cfg.pre_norm, **LAYER_SWITCHES)
        fields.ignore("layer_idx", "nhid_factor", "dropout")
        fields.finish()


def _read_preprocessing(fields: Fields) -> bool:
    fields.fix(num_features=PAIR, normalize_on_train_only=True)
    fields.fix(normalize_x=True, normalize_by_used_features=True)
    fields.ignore("nan_handling_enabled")  # it pads flags that nothing reads
    return fields.take("remove_outliers")


def _check_label_embedding(fields: Fields, d_model: int, n_classes: int) -> None:
    fields.fix(num_inputs=1, embedding_size=d_model, max_num_classes=n_classes)
    fields.fix(nan_handling_y_encoder=True, y_encoder_type="linear")
    fields.fix(cls_y_encoder_type="emby_embedding")
    fields.ignore("num_features", "yemb_freeze_type", "init_seed_dict", "RBF_config")
    fields.ignore("reg_y_numeric_embed_type", "mask_token_emb_type")  # of other embeddings


def _read_number_embedding(fields: Fields, d_model: int) -> tuple[int | None, int | None]:
    fields.fix(num_features=PAIR, embedding_size=d_model, mask_embedding_size=d_model)
    fields.fix(encoder_use_bias=True, in_keys=["data"], use_feature_group_encoder=True)
    fields.fix(feature_embedding_type="mask_embedding", mask_token_emb_type="mask_emb")
    fields.fix(feature_fusion_network_type="original")
    fields.ignore("categorical_features_class_num", "init_seed_dict")
    if fields.choose("numeric_embed_type", "linear", "RBF") == "linear":
        fields.ignore("RBF_config")
        return None, None
    stored = fields.take("RBF_config")
    kernels = Fields({name.removeprefix("RBF_"): value for name, value in stored.items()})
    kernels.fix(use_random_kernels=False, use_original_features=False)
    kernels.fix(exponent_digits=1, log_base=10)
    kernels.ignore("sigma", "use_learn_sigma", "use_learn_embeddings")  # the values are stored
    sizes = kernels.take("n_kernels"), kernels.take("token_embed_dim")
    kernels.finish()
    return sizes
