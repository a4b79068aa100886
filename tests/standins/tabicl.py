import torch
from tabicl._model.tabicl import TabICL

from hooked_tabular.upstream.tabicl import V1_SWITCHES
from standins.weights import randomise

# Without V2, each is a v1 config as the oldest files have it.
FULL = {
    "max_classes": 10,
    "embed_dim": 128,
    "col_num_blocks": 3,
    "col_nhead": 4,
    "col_num_inds": 128,
    "row_num_blocks": 3,
    "row_nhead": 8,
    "row_num_cls": 4,
    "row_rope_base": 100000,
    "icl_num_blocks": 12,
    "icl_nhead": 4,
    "ff_factor": 2,
    "dropout": 0.0,
    "activation": "gelu",
    "norm_first": True,
}
TINY = FULL | {"embed_dim": 16, "col_num_inds": 6, "icl_num_blocks": 3}
TINY |= dict.fromkeys(
    ("col_num_blocks", "col_nhead", "row_num_blocks", "row_nhead", "icl_nhead"), 2
)
V2 = {
    "num_quantiles": 999,
    "col_affine": False,
    "col_feature_group": "same",
    "col_feature_group_size": 3,
    "col_target_aware": True,
    "col_ssmax": "qassmax-mlp-elementwise",
    "icl_ssmax": "qassmax-mlp-elementwise",
    "row_rope_interleaved": False,
    "bias_free_ln": False,
}
FULL_V2 = FULL | V2 | {"col_nhead": 8, "icl_nhead": 8}


def config_for(task, config):
    return config | {"max_classes": 0, "bias_free_ln": True} if task == "regression" else config


def write(folder, task, config):
    config = config_for(task, config)
    module = TabICL(**V1_SWITCHES | config)
    # The length scaling multiplies every score by its output, so it is kept near 1.
    randomise(
        module,
        writers=("out_proj.weight", "linear2.weight", "base_mlp.0.weight", "base_mlp.2.weight"),
    )
    torch.save({"config": config, "state_dict": module.state_dict()}, folder / "tabicl.ckpt")
    return folder / "tabicl.ckpt"
