"""LimiX. Its publisher has no package; TabTune carries an unchanged copy of the network."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.upstream.reference import Reference, import_alone


class LimiXReference(Reference):
    package = "tabtune"
    install = "pip install --no-deps tabtune==0.2.1"
    stages = {"blocks": "transformer_encoder.layers"}

    def load(self, path: Path) -> nn.Module:
        network = import_alone("tabtune.models.limix.transformer")
        content = torch.load(path, "cpu", weights_only=True)
        # The publisher's loader defaults to pre-norm, unlike the constructor.
        plain = {
            "mask_prediction": False,
            "dropout": 0,
            "recompute_attn": False,
            "device": None,
            "dtype": None,
        }
        module = network.FeaturesTransformer(**{"pre_norm": True} | content["config"] | plain)
        module.load_state_dict(content["state_dict"])
        return module

    def forward(self, inputs: Inputs) -> Output:
        task = "cls" if self.cfg.task == "classification" else "reg"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.cfg.seed)  # for the column codes
            return self.module(inputs.x, inputs.y_context.float(), inputs.n_context, task_type=task)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output[0]
