from hooked_tabular.upstream.reference import import_alone
from standins.weights import randomise

FULL = {"dim": 512, "n_layers": 12, "n_heads": 4}
BINS = {"dim_output": 1000}  # v2's regressor
TINY = {"dim": 24, "n_layers": 3, "n_heads": 2}


def config_for(task, sizes):
    return {"dim_output": 10 if task == "classification" else 1, "task": task.upper()} | sizes


def build(config):
    network = import_alone("autogluon.tabular.models.mitra._internal.models.tab2d")
    return network.Tab2D(**config, use_pretrained_weights=False, path_to_weights="", device="cpu")


def write(folder, task, sizes):
    module = build(config_for(task, sizes))
    randomise(module, writers=("o.weight", "linear2.weight", "linear4.weight"))
    module.save_pretrained(folder)
    return folder / "model.safetensors"
