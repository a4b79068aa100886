import json

from safetensors.torch import save_file

from hooked_tabular.upstream.tabdpt import import_tabdpt
from standins.weights import randomise

FULL = {
    "emsize": 512,
    "nlayers": 32,
    "nhead": 8,
    "ff_dim": 512,
    "max_num_features": 128,
    "max_num_classes": 16,
    "regression_bin_count": 2048,
    "regression_bin_min": -10,
    "regression_bin_max": 10,
    "y_encoder_dim": 128,
    "n_thinking_rows": 64,
    "min_eval_context": 64,
    "max_eval_context": 1048576,
    "enc_cell_dim": -1,
    "num_col_attn_layers": 2,
}
FULL_1_1 = {"emsize": 768, "nlayers": 16, "nhead": 8, "nhid_factor": 2}
FULL_1_1 |= {"max_num_features": 100, "max_num_classes": 10}
SMALL = {"emsize": 24, "nlayers": 3, "nhead": 3, "max_num_features": 20, "max_num_classes": 10}
TINY = FULL | SMALL | {"ff_dim": 32, "regression_bin_count": 20, "y_encoder_dim": 6}
TINY |= {"n_thinking_rows": 4, "min_eval_context": 8, "max_eval_context": 4096}
TINY_1_1 = FULL_1_1 | SMALL


def build(version, config):
    sizes = {
        "dropout": 0.0,
        "n_out": config["max_num_classes"],
        "nhead": config["nhead"],
        "ninp": config["emsize"],
        "nlayers": config["nlayers"],
        "num_features": config["max_num_features"],
    }
    if version == "1.1":
        sizes["nhid"] = config["emsize"] * config["nhid_factor"]
    else:
        same = ("regression_", "y_encoder_dim", "n_thinking_rows", "enc_cell_dim")
        sizes |= {name: value for name, value in config.items() if name.startswith(same)}
        sizes |= {"base_len": config["min_eval_context"], "max_len": config["max_eval_context"]}
        sizes["nhid"] = config["ff_dim"]
    return import_tabdpt(version).TabDPTModel(**sizes, use_flash=False)


def write(folder, task, version, config):
    writers = ("out_proj.weight", "ff.down.weight", "ff.2.weight")
    module = randomise(build(version, config), writers, leave=(".n0", "max_len_f", "kappa"))
    tensors = {f"_orig_mod.model.{name}": x for name, x in module.state_dict().items()}
    header = {"model": config, "training": {"dropout": 0.0}, "env": {"device": "cuda:0"}}
    path = folder / f"tabdpt{version.replace('.', '_')}.safetensors"
    save_file(tensors, path, {"cfg": json.dumps(header)})
    return path
