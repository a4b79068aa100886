from importlib import import_module

import torch

from standins.weights import randomise

# Like the medium size, it narrows its rows, and its test rows read two heads.
TINY = {
    "cell_channels": 16,
    "num_embedding_layers": 2,
    "num_embedding_heads": 2,
    "num_inducing_points": 6,
    "group_size": 3,
    "num_frequencies": 8,
    "num_readout_tokens": 2,
    "icl_channels": 24,
    "num_icl_layers": 3,
    "num_icl_heads": 4,
    "num_icl_key_value_heads_for_query": 2,
}


def build(task, sizes):
    """`sizes` may be the name of a published size."""
    network = import_module("sdm.models.kumo.tabular.model")
    outputs = (10, 0) if task == "classification" else (0, 999)
    sizes = network.MODEL_KWARGS[sizes] if isinstance(sizes, str) else sizes
    return network._KumoTabular(*outputs, **sizes)


def write(folder, task, sizes):
    module = randomise(build(task, sizes), ("out_lin.weight", "mlp.3.weight"), leave=["inv_freq"])
    tensors = {}
    for name, tensor in module.state_dict().items():
        if name.endswith("head_scale"):  # it multiplies the scores, with the log of the keys' count
            tensor += 0.4
        tensors[name.replace(".query_scaling.", ".sdpa.query_scaling.")] = tensor
    path = folder / ("classifier.pt" if task == "classification" else "regressor.pt")
    torch.save(
        tensors if isinstance(sizes, str) else {"config": sizes, "state_dict": tensors}, path
    )
    return path
