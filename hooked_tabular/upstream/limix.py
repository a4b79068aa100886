"""LimiX, through TabTune's unchanged copy of the publisher's earlier code, since that is on PyPI.

The current code computes the same, but that it neither clips outliers nor rounds labels, and
that a seed gives it other column codes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared.limix_config import is_current
from hooked_tabular.upstream.reference import Reference, import_alone

EARLIER_FIELDS = (
    *("preprocess_config_x", "decoder_config", "feature_positional_embedding_type"),
    *("nlayers", "nhead", "embed_dim", "hid_dim", "features_per_group", "pre_norm"),
    *("cross_share_all_kv_heads", "seq_attn_isolated"),
)
EARLIER_CELL_FIELDS = ("num_features", "embedding_size", "mask_embedding_size", "encoder_use_bias")
EARLIER_LABEL_FIELDS = ("num_inputs", "embedding_size", "nan_handling_y_encoder", "max_num_classes")
UNUSED_KERNEL_SWITCHES = ("use_learn_sigma", "use_random_kernels", "use_original_features")


def in_earlier_form(config: dict[str, Any]) -> dict[str, Any]:
    cells, labels = config["encoder_config_x"], config["encoder_config_y"]
    kernels = {k.removeprefix("RBF_"): v for k, v in (cells.get("RBF_config") or {}).items()}
    return {name: config[name] for name in EARLIER_FIELDS if name in config} | {
        "layer_arch": config["model_structure_config"]["layers"][0]["arch"],
        "preprocess_config_x": config["preprocess_config_x"] | {"remove_outliers": False},
        "encoder_config_y": {name: labels[name] for name in EARLIER_LABEL_FIELDS},
        "encoder_config_x": {
            **{name: cells[name] for name in EARLIER_CELL_FIELDS},
            "numeric_embed_type": cells.get("numeric_embed_type", "linear"),
            "RBF_config": dict.fromkeys(UNUSED_KERNEL_SWITCHES, False) | kernels,
        },
    }


class WithoutHalfPrecision(TorchFunctionMode):
    """Gives float32 wherever float16 is asked for."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widened(x: Any) -> Any:
            return torch.float32 if x is torch.float16 else x

        return func(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


class LimiXReference(Reference):
    package = "tabtune"
    install = "pip install --no-deps tabtune==0.2.1"
    stages = {"blocks": "transformer_encoder.layers"}

    def load(self, path: Path) -> nn.Module:
        network = import_alone("tabtune.models.limix.transformer")
        content = torch.load(path, "cpu", weights_only=True)
        self.current = is_current(content["config"])
        config = in_earlier_form(content["config"]) if self.current else content["config"]
        # The publisher's loader defaults to pre-norm, unlike the constructor.
        plain = {
            "mask_prediction": False,
            "dropout": 0,
            "recompute_attn": False,
            "device": None,
            "dtype": None,
        }
        module = network.FeaturesTransformer(**{"pre_norm": True} | config | plain)
        module.load_state_dict(content["state_dict"])
        return module

    def forward(self, inputs: Inputs) -> Output:
        task = "cls" if self.cfg.task == "classification" else "reg"
        precision = WithoutHalfPrecision() if self.current else nullcontext()
        with torch.random.fork_rng(devices=[]), precision:
            torch.default_generator.manual_seed(self.cfg.seed)  # for the column codes
            return self.module(inputs.x, inputs.y_context.float(), inputs.n_context, task_type=task)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output[0]
