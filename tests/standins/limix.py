from copy import deepcopy

import torch

from hooked_tabular.upstream.reference import import_alone
from standins.weights import randomise


def large(width=192, heads=6, layers=12):
    """The 16M's config, without the switches that its loader has defaults for."""
    return {
        "preprocess_config_x": {
            "num_features": 2,
            "nan_handling_enabled": True,
            "normalize_on_train_only": True,
            "normalize_x": True,
            "remove_outliers": True,
            "normalize_by_used_features": True,
        },
        "encoder_config_x": {
            "num_features": 2,
            "embedding_size": width,
            "mask_embedding_size": width,
            "encoder_use_bias": True,
        },
        "encoder_config_y": {
            "num_inputs": 1,
            "embedding_size": width,
            "nan_handling_y_encoder": True,
            "max_num_classes": 10,
        },
        "decoder_config": {"num_classes": 10},
        "nlayers": layers,
        "nhead": heads,
        "embed_dim": width,
        "hid_dim": 4 * width,
        "features_per_group": 2,
        "dropout": 0,
        "recompute_attn": False,
    }


def small(width=96, heads=6, layers=12):
    """The 2M's config."""
    config = large(width, heads, layers)
    config["preprocess_config_x"]["remove_outliers"] = False
    off = ("use_learn_sigma", "use_learn_embeddings", "use_random_kernels", "use_original_features")
    kernels = {"token_embed_dim": 16, "n_kernels": 64, "sigma": 0.5} | dict.fromkeys(off, False)
    config["encoder_config_x"] |= {"numeric_embed_type": "RBF", "RBF_config": kernels}
    return config | {
        "feature_positional_embedding_type": "none",
        "pre_norm": False,
        "activation": "gelu",
        "layer_arch": "smf",
        "self_share_all_kv_heads": False,
        "cross_share_all_kv_heads": False,
        "seq_attn_isolated": True,
        "seq_attn_serial": False,
        "mask_prediction": False,
    }


def build(config):
    network = import_alone("tabtune.models.limix.transformer")
    return network.FeaturesTransformer(**{"pre_norm": True} | config)


def write(folder, task, config):
    module = build(config)
    randomise(module, writers=("out_proj_weight", "mlp.2.weight"), leave=["sigma"])
    torch.save({"config": config, "state_dict": module.state_dict()}, folder / "limix.ckpt")
    return folder / "limix.ckpt"


def in_current_form(config):
    """The fields that the publisher's loader has needed since it was rewritten."""
    config, pre_norm = deepcopy(config), config.get("pre_norm", True)
    layer = {"emsize": config["embed_dim"], "nhead": config["nhead"], "hid_dim": config["hid_dim"]}
    layer |= {"arch": config.pop("layer_arch", "fmfmsm")} | ({"pre_norm": True} if pre_norm else {})
    cells = config["encoder_config_x"]
    cells |= {"categorical_features_class_num": 100}
    if cells.setdefault("numeric_embed_type", "linear") == "RBF":
        kept = ("token_embed_dim", "n_kernels", "sigma", "use_learn_embeddings")
        cells["RBF_config"] = {f"RBF_{name}": cells["RBF_config"][name] for name in kept}
        cells["RBF_config"] |= {"RBF_exponent_digits": 1, "RBF_log_base": 10}
    config["encoder_config_y"]["num_features"] = 1
    n_layers = config["nlayers"]
    return config | {
        "model_structure_config": {
            "nlayers": n_layers,
            "layers": [dict(layer) for _ in range(n_layers)],
        },
        "tf_mlp_layer_type": "normal",
        "tf_mlp_activation_fuction": "gelu",
        "tf_mlp_use_bias": False,
        "tf_attention_layer_type": "original",
        "tf_attention_use_bias": False,
        "num_buckets": 0,
    }
