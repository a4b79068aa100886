import json

from safetensors.torch import save_file

from hooked_tabular.upstream.reference import import_alone
from standins.weights import randomise

FULL = {
    "embed_dim": 256,
    "max_classes": 10,
    "col_num_blocks": 3,
    "col_nhead": 4,
    "col_num_inds": 256,
    "row_num_blocks": 3,
    "row_nhead": 8,
    "row_num_cls": 8,
    "icl_num_blocks": 24,
    "icl_nhead": 8,
    "ff_factor": 4,
    "feature_group_size": 3,
    "num_freq": 32,
    "decoder_hidden": None,
}
FULL_1_1 = FULL | {"embed_dim": 128, "decoder_hidden": 2048}
NARROW = FULL | {"embed_dim": 32, "col_num_inds": 32, "decoder_hidden": 96}  # full depth
TINY = FULL | {"embed_dim": 16, "col_num_inds": 6, "icl_num_blocks": 3, "col_num_blocks": 1}
TINY |= dict.fromkeys(("col_nhead", "row_num_blocks", "row_nhead", "row_num_cls", "icl_nhead"), 2)


def build(config):
    return import_alone("tabfm.src.pytorch.model").TabFM(**config)


def write(folder, task, config, dtype=None):
    config = config | {"is_classifier": task == "classification"}
    module = randomise(build(config))
    for name, weight in module.state_dict().items():
        if ".post_" in name:  # each write is normalised, so its size is set here
            weight *= 0.3
    (folder / task).mkdir()
    (folder / task / "config.json").write_text(json.dumps(config))
    save_file(module.to(dtype).state_dict(), folder / task / "model.safetensors")
    return folder / task / "model.safetensors"
