import torch

from hooked_tabular.upstream.tabpfn_v1 import import_v1
from standins.weights import randomise

FULL = {
    "emsize": 512,
    "nhead": 4,
    "nhid_factor": 2,
    "nlayers": 12,
    "num_features": 100,
    "max_num_classes": 10,
    "dropout": 0.0,
    "efficient_eval_masking": True,
    "normalize_by_used_features": True,
    "normalize_to_ranking": False,
    "nan_prob_no_reason": 0.0,
    "prior_type": "prior_bag",
}
TINY = FULL | {"emsize": 24, "nhead": 3, "nlayers": 3, "num_features": 20}


def build(config):
    encoders, d_model = import_v1("tabpfn.encoders"), config["emsize"]
    module = import_v1("tabpfn.transformer").TransformerModel(
        encoders.Linear(config["num_features"], d_model),
        config["max_num_classes"],
        d_model,
        config["nhead"],
        d_model * config["nhid_factor"],
        config["nlayers"],
        y_encoder=encoders.Linear(1, d_model),
    )
    module.criterion = torch.nn.CrossEntropyLoss(torch.ones(config["max_num_classes"]))
    return module


def write(folder, task, config):
    module = randomise(build(config), writers=("out_proj.weight", "linear2.weight"))
    # A table's cells are scaled up by the share of columns that it leaves empty.
    module.encoder.weight.data *= 2 * config["num_features"] ** -0.5
    tensors = {f"module.{name}": x for name, x in module.state_dict().items()}
    torch.save((tensors, None, config), folder / "prior_diff_real_checkpoint_n_0_epoch_42.cpkt")
    return folder / "prior_diff_real_checkpoint_n_0_epoch_42.cpkt"
