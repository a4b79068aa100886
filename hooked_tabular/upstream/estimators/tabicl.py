"""`TabICLClassifier` and `TabICLRegressor`."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hooked_tabular.core.config import Task
from hooked_tabular.data.encoding import Encoding
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.upstream.estimators.adapter import Adapter, on_tensors
from hooked_tabular.upstream.estimators.attached import AttachedModel


class TabICLAdapter(Adapter):
    package, release = "tabicl", "2.2"
    blocked = ("fit", "save")

    def __init__(self, estimator: Any, task: Task) -> None:
        super().__init__(estimator, task)
        self.device = torch.device(estimator.device_)
        if estimator.model_kv_cache_ is not None:
            self.refuse("kv_cache", "It never reruns the context. Fit with kv_cache=False.")
        if task == "classification" and estimator.n_classes_ > estimator.model_.max_classes:
            self.refuse(f"{estimator.n_classes_} classes, which it splits into a hierarchy")
        embedder = estimator.model_.col_embedder
        if embedder.target_aware and not embedder.feature_group:
            self.refuse("col_target_aware but not col_feature_group, whose members share a stage")

    def checkpoint(self) -> Checkpoint:
        module = self.estimator.model_
        switches = signature(type(module)).parameters
        defaults = {name: switch.default for name, switch in switches.items()}
        return Checkpoint(defaults | self.estimator.model_config_, module.state_dict())

    def replacements(self, model: AttachedModel) -> dict[str, Any]:
        original = self.estimator.ensemble_generator_
        generator, module = copy(original), copy(self.estimator.model_)
        meanings = list(self._encodings(model))
        waiting: list[Encoding] = []

        def transform(*args: Any, **kwargs: Any) -> Any:
            waiting[:] = meanings  # once per prediction, after which the members come in order
            return original.transform(*args, **kwargs)

        def forward(
            X: Tensor,
            y_train: Tensor,
            feature_shuffles: list[list[int]] | None = None,
            return_logits: bool = True,
            softmax_temperature: float = 1.0,
            **speed_settings: Any,
        ) -> Tensor:
            members = zip(X.split(1), y_train.split(1), strict=True)
            inputs = [Inputs(x, y, encoding=waiting.pop(0)) for x, y in members]
            if feature_shuffles is not None and not module.col_embedder.feature_group:
                # Version 1 embeds the first member's columns only, and reorders them for the rest.
                reorder = partial(module.col_embedder.map_feature_shuffle, feature_shuffles[0])
                pairs = zip(inputs, map(reorder, feature_shuffles), strict=True)
                inputs = [_with_columns(one, inputs[0], order) for one, order in pairs]
            output = torch.cat([model.run_member(one) for one in inputs])
            return output if return_logits else (output / softmax_temperature).softmax(dim=-1)

        generator.transform, module._inference_forward = transform, forward
        return {"ensemble_generator_": generator, "model_": module}

    @property
    def n_fitted(self) -> int:
        return len(self.estimator.ensemble_generator_.X_)

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = logits / self.estimator.softmax_temperature
        if self.estimator.average_logits:
            return logits.mean(dim=0).softmax(dim=-1)
        return logits.softmax(dim=-1).mean(dim=0)

    def mean_prediction(self, outputs: Sequence[Tensor]) -> Tensor:
        mean = torch.stack(list(outputs)).mean(dim=(0, 2))
        return on_tensors(self.estimator.y_scaler_.inverse_transform)(mean)

    def _encodings(self, model: AttachedModel) -> Iterator[Encoding]:
        estimator, generator = self.estimator, self.estimator.ensemble_generator_
        kept = zip(self._encoded_columns(), generator.unique_filter_.features_to_keep_, strict=True)
        columns = [column for column, varies in kept if varies]
        members = [member for group in generator.ensemble_configs_.values() for member in group]
        scaler = getattr(estimator, "y_scaler_", None)
        for i, (order, codes) in enumerate(members):
            yield Encoding(
                family=model.cfg.family,
                task=self.task,
                columns=self.columns,
                kept=tuple(columns[j] for j in order),
                classes=None if codes is None else estimator.classes_[np.argsort(codes)],
                to_units=on_tensors(scaler and scaler.inverse_transform),
                from_units=on_tensors(scaler and scaler.transform),
                member=i,
            )

    def _encoded_columns(self) -> list[Hashable]:
        """Of a frame, the categories come first and columns of other types are dropped."""
        parts = getattr(self.estimator.X_encoder_.tfm_, "transformers_", None)
        columns = self.columns
        if parts is None:
            return list(columns)
        return [columns[i] for name, _, chosen in parts if name != "remainder" for i in chosen]


def _with_columns(inputs: Inputs, source: Inputs, order: list[int]) -> Inputs:
    assert inputs.encoding is not None
    encoding = replace(inputs.encoding, kept=tuple(source.columns[j] for j in order))
    return replace(inputs, x=source.x[:, :, order], encoding=encoding)
