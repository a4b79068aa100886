"""TabPFN v2 files with the legacy fused keys of the published ones."""

import torch
from tabpfn.architectures import tabpfn_v2

from standins.weights import randomise

FULL = {"emsize": 192, "nhead": 6, "nlayers": 12, "features_per_group": 2}
TINY = {"emsize": 24, "nhead": 3, "nlayers": 3, "features_per_group": 2}
ATTENTIONS = {
    "per_sample_attention_between_features": "self_attn_between_features",
    "per_column_attention_between_cells": "self_attn_between_items",
}


def legacy_keys(module, config):
    current, heads = module.state_dict(), config["nhead"]
    renamed = {
        "feature_group_embedder": "encoder.5.layer",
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


def write(path, task, sizes, n_buckets=5000):
    classify = task == "classification"
    config = sizes | {"max_num_classes": 10 * classify, "num_buckets": n_buckets}
    config["a_training_setting"] = 0.1
    module = tabpfn_v2.get_architecture(tabpfn_v2.parse_config(config)[0])
    randomise(module, writers=("out_projection.weight", "mlp.2.weight"))
    state = legacy_keys(module, config)
    if not classify:
        state["criterion.borders"] = torch.linspace(-2, 2.5, n_buckets + 1).sinh()
        state["criterion.losses_per_bucket"] = torch.zeros(n_buckets)
    torch.save({"state_dict": state, "config": config}, path)
    return path


def write_tiny(folder, task):
    return write(folder / "tabpfn.ckpt", task, TINY, n_buckets=20)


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
