"""TabPFN files as published: versions 2 and 2.5 with the old fused keys, 3.5 as safetensors."""

import torch
from tabpfn.architectures import ARCHITECTURES, tabpfn_v2
from tabpfn.checkpoint import save_as_safetensors

from standins.weights import randomise

FULL = {"emsize": 192, "nhead": 6, "nlayers": 12, "features_per_group": 2}
TINY = {"emsize": 24, "nhead": 3, "nlayers": 3, "features_per_group": 2}
FULL_2_5 = {"emsize": 192, "nhead": 3, "nlayers": 24, "features_per_group": 3}
FULL_2_5 |= {"num_thinking_rows": 64, "encoder_mlp_hidden_dim": 1024}
TINY_2_5 = FULL_2_5 | {"emsize": 24, "nlayers": 3, "num_thinking_rows": 4}
TINY_2_5 |= {"encoder_mlp_hidden_dim": 32}
FULL_3 = {"icl_num_kv_heads_test": 1, "use_rope": True, "inference_row_chunk_size": 2048}
FULL_3_5 = FULL_3 | {"use_qk_norm": True}
TINY_3 = FULL_3 | {
    "embed_dim": 16,
    "nlayers": 3,
    "dist_embed_num_inducing_points": 6,
    "feat_agg_num_cls_tokens": 3,
    "decoder_num_heads": 3,
    "decoder_head_dim": 8,
    "softmax_scaling_mlp_hidden_dim": 12,
    "icl_num_heads": 2,
}
TINY_3 |= {f"{s}_num_{n}": 2 for s in ("dist_embed", "feat_agg") for n in ("blocks", "heads")}
WRITERS = ("out_projection.weight", "mlp.2.weight", "base_mlp.0.weight")
SHUFFLED = {"categorical_name": "ordinal_very_common_categories_shuffled"}
TRANSFORMS = {
    "2.6": [{"name": "quantile_uni", "categorical_name": "numeric"}],
    "3": [{"name": "squashing_scaler_default", "global_transformer_name": "svd", **SHUFFLED}],
    "3.5": [{"name": "none", "categorical_name": "ordinal_shuffled"}],
}
SETTINGS = {
    "2.6": {"OUTLIER_REMOVAL_STD": None, "POLYNOMIAL_FEATURES": 2},
    "3": {"ENABLE_GPU_PREPROCESSING": True},
    "3.5": {
        "OUTLIER_REMOVAL_STD": 12.0,
        "SOFTMAX_TEMPERATURE": 1.0,
        "ENABLE_GPU_PREPROCESSING": True,
        "TRANSFORM_DATES": True,
    },
}
ATTENTIONS = {
    "per_sample_attention_between_features": "self_attn_between_features",
    "per_column_attention_between_cells": "self_attn_between_items",
}


def legacy_keys(module, config):
    current, heads = module.state_dict(), config["nhead"]
    if "add_thinking_rows.row_token_values_TE" in current:
        thinking = current.pop("add_thinking_rows.row_token_values_TE")
        current["add_thinking_tokens.row_token_values"] = thinking
    encoder = "mlp" if config.get("encoder_type") == "mlp" else "layer"
    renamed = {
        "feature_group_embedder": f"encoder.5.{encoder}",
        "target_embedder": f"y_encoder.{2 if config['max_num_classes'] else 1}.layer",
        "output_projection": "decoder_dict.standard",
    }
    state = {}
    for name, tensor in current.items():
        first, rest = name.split(".", 1)
        if first != "blocks":
            state[f"{renamed.get(first, first)}.{rest}"] = tensor
    for i in range(config["nlayers"]):
        new, old = f"blocks.{i}", f"transformer_encoder.layers.{i}"
        state[f"{old}.mlp.linear1.weight"] = current[f"{new}.mlp.0.weight"]
        state[f"{old}.mlp.linear2.weight"] = current[f"{new}.mlp.2.weight"]
        for now, then in ATTENTIONS.items():
            *qkv, out = (current[f"{new}.{now}.{p}_projection.weight"] for p in (*"qkv", "out"))
            state[f"{old}.{then}._w_qkv"] = torch.stack(qkv).unflatten(1, (heads, -1))
            state[f"{old}.{then}._w_out"] = out.T.unflatten(0, (heads, -1)).contiguous()
    return state


def build(version, task, sizes, n_buckets=5000):
    """A published file's content."""
    classify = task == "classification"
    most = 160 if version.startswith("3") else 10
    config = {"max_num_classes": most * (classify or version == "3.5"), "num_buckets": n_buckets}
    if version in ("2.5", "2.6"):
        config["encoder_type"] = "linear" if classify else "mlp"
    if version == "3":
        config["decoder_use_softmax_scaling"] = classify
    config |= sizes | ({} if version == "3.5" else {"a_training_setting": 0.1})
    name = "tabpfn_v" + version.replace(".", "_")
    module = ARCHITECTURES[name].get_architecture(ARCHITECTURES[name].parse_config(config)[0])
    content = {"config": config}
    if version != "2":
        content["architecture_name"] = "base" if version == "2.5" else name
    if version not in ("2", "2.5"):
        content["inference_config"] = {"PREPROCESS_TRANSFORMS": TRANSFORMS[version]} | SETTINGS[
            version
        ]
    if not next(module.parameters()).is_meta:
        randomise(module, WRITERS, leave=("rope.freqs", "regression_borders"))
        sharpen(module)
    state = legacy_keys(module, config) if version in ("2", "2.5") else module.state_dict()
    if not classify and version.startswith("2"):
        state["criterion.borders"] = torch.linspace(-2, 2.5, n_buckets + 1).sinh()
        state["criterion.losses_per_bucket"] = torch.zeros(n_buckets)
    return content | {"state_dict": state}


@torch.no_grad()
def sharpen(module):
    """Random query scales are near 0, which would leave attention and the class head uniform."""
    for name, weight in module.named_parameters():
        if name.endswith("base_mlp.2.bias"):
            weight += 6 if "many_class_decoder" in name else 1


def write(path, task, sizes, n_buckets=5000, version="2"):
    content = build(version, task, sizes, n_buckets)
    (save_as_safetensors if version == "3.5" else torch.save)(content, path)
    return path


def writer(version, sizes, n_buckets=5000):
    file = f"tabpfn-v{version}.{'safetensors' if version == '3.5' else 'ckpt'}"
    return lambda folder, task: write(folder / file, task, sizes, n_buckets, version)


def write_from(model, path):
    """One of our own TabPFN v2 models as a file for upstream. Independent of the key map."""
    cfg, ours = model.cfg, model.state_dict()
    classify = cfg.task == "classification"
    config = {"emsize": cfg.d_model, "nhead": cfg.n_heads, "nlayers": cfg.n_layers}
    config |= {"max_num_classes": cfg.d_out * classify, "num_buckets": cfg.d_out}
    module = tabpfn_v2.get_architecture(tabpfn_v2.parse_config(config)[0])
    module.feature_group_embedder = model.embed.features
    module.target_embedder = model.embed.label
    module.feature_positional_embedding_embeddings = model.embed.position
    module.output_projection = model.unembed.decoder
    for theirs, block in zip(module.blocks, model.blocks, strict=True):
        theirs.mlp[0].weight.data = block.mlp.W_in.data.T
        theirs.mlp[2].weight.data = block.mlp.W_out.data.T
        for name, attention in zip(
            ATTENTIONS, (block.feature_attn, block.sample_attn), strict=True
        ):
            for p in "qkv":
                weight = getattr(attention, f"W_{p.upper()}").data.mT.flatten(0, 1)
                theirs.get_submodule(f"{name}.{p}_projection").weight.data = weight
            theirs.get_submodule(name).out_projection.weight.data = attention.W_O.data.flatten(
                0, 1
            ).T
    state = legacy_keys(module, config)
    if not classify:
        state["criterion.borders"] = ours["unembed.readout.borders"]
        state["criterion.losses_per_bucket"] = torch.zeros(cfg.d_out)
    torch.save({"state_dict": state, "config": config}, path)
    return path
