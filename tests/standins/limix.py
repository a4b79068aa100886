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
