"""`TabPFNClassifier` and `TabPFNRegressor`."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import asdict
from types import SimpleNamespace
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

ENGINES = ("InferenceEngineCachePreprocessing", "InferenceEngineOnDemand")
ADDED = {
    "svd": "<svd {} of all columns>",
    "poly": "<product {} of two columns>",
    "fingerprint": "<row fingerprint>",
}
"""The columns that the estimator adds, by the first word of its name for them."""


class TabPFNAdapter(Adapter):
    package, release = "tabpfn", "10.5"
    blocked = (
        "fit",
        "fit_from_preprocessed",
        "fit_with_differentiable_input",
        "get_attention_readout",
        "get_embeddings",
        "predict_batched",
        "predict_proba_batched",
        "save_fit_state",
        "to",
    )

    def __init__(self, estimator: Any, task: Task) -> None:
        super().__init__(estimator, task)
        if getattr(estimator, "target_estimators_", None) is not None:
            self.refuse("several targets")
        if not hasattr(estimator, "executor_"):
            self.refuse("a constant target, which it predicts without its network")
        if type(estimator.executor_).__name__ not in ENGINES:
            self.refuse(f"fit_mode={estimator.fit_mode!r}", 'Use fit_mode="fit_preprocessors".')
        self.ensemble = estimator.executor_.ensemble_preprocessor
        precision = estimator.forced_inference_dtype_
        unsupported = {
            "differentiable_input": estimator.differentiable_input,
            "several models in model_path": len(estimator.models_) > 1,
            f"inference_precision={precision}": precision not in (None, torch.float32),
            "sample weights": self.ensemble.sample_weight_mode is not None,
            "an additional model input": self.ensemble.additional_model_input is not None,
        }
        for what in (what for what, used in unsupported.items() if used):
            self.refuse(what)
        self.device, *others = estimator.devices_
        if others:
            self.refuse(
                "several devices",
                f'device="auto" takes every GPU. Call estimator.to("{self.device}") first.',
            )

    def checkpoint(self) -> Checkpoint:
        [module], [config] = self.estimator.models_, self.estimator.configs_
        tensors = module.state_dict()
        if self.task == "regression":
            tensors["criterion.borders"] = self.estimator.znorm_space_bardist_.borders
        architecture = type(module).__module__.rpartition(".")[2]
        settings = asdict(self.estimator.inference_config_)
        return Checkpoint(asdict(config), tensors, architecture, settings)

    def replacements(self, model: AttachedModel) -> dict[str, Any]:
        model.embed.code_device = self.device  # type: ignore[assignment]
        sources = self._sources()

        def call_model(
            *, members: list[Any], X_tests: list[Any], **speed_settings: Any
        ) -> list[tuple[list[int], Tensor]]:
            inputs = (self._inputs(model, sources, *p) for p in zip(members, X_tests, strict=True))
            return [([i], model.run_member(one).transpose(0, 1)) for i, one in enumerate(inputs)]

        executor = copy(self.estimator.executor_)
        executor._call_model = call_model
        return {"executor_": executor}

    @property
    def n_fitted(self) -> int:
        return self.estimator.n_train_samples_

    def probabilities(self, logits: Tensor) -> Tensor:
        shares = self.estimator.logits_to_probabilities(logits)
        if (cuts := getattr(self.estimator, "tuned_classification_thresholds_", None)) is not None:
            shares = shares / torch.tensor(cuts).clamp(min=1e-8)
        return shares / shares.sum(dim=-1, keepdim=True)

    def mean_prediction(self, outputs: Sequence[Tensor]) -> Tensor:
        """The estimator's own steps, fed with these outputs and kept from taking the log of 0."""
        from tabpfn import regressor

        twin, pairs = copy(self.estimator), zip(outputs, self.ensemble.configs, strict=True)
        twin.executor_ = SimpleNamespace(
            iter_outputs=lambda *_, **__: pairs, use_torch_inference_mode=lambda **_: None
        )
        bars = twin.znorm_space_bardist_
        borders, tiny = bars.borders.cpu(), torch.finfo(torch.float64).tiny
        shares = torch.stack(
            [
                regressor.translate_probs_across_borders(one, frm=torch.tensor(own), to=borders)
                for own, one in twin._iter_forward_executor(np.empty(0), use_inference_mode=True)
            ]
        ).clamp(min=tiny**0.5)
        total = (shares.log() if regressor.resolved_average_before_softmax(twin) else shares).sum(0)
        logits = twin._reduce_accumulated_logits(total, len(outputs))

        def in_units(standardised: Tensor) -> Tensor:
            return standardised.cpu().double() * twin.y_train_std_ + twin.y_train_mean_

        values = in_units(bars.bucket_means())
        if (cap := twin._truncate_above()) is not None:
            starts = in_units(borders[:-1])
            logits = logits.masked_fill(starts >= cap, -torch.inf)
            values = values.masked_fill(starts <= 0, 0)
        return getattr(twin, "mean_calibration_scale_", 1.0) * (logits.softmax(dim=-1) @ values)

    def _inputs(
        self, model: AttachedModel, sources: dict[str, Hashable], member: Any, X_test: Any
    ) -> Inputs:
        from tabpfn import inference

        x, y = inference._prepare_model_inputs(
            self.device, torch.float32, member.X_train, X_test, member.y_train
        )
        x, schema = inference._maybe_run_gpu_preprocessing(
            x, member.gpu_preprocessor, member.feature_schema, num_train_rows=len(y)
        )
        config = member.config
        number = [other.estimator_id for other in self.ensemble.configs].index(config.estimator_id)
        target = getattr(config, "target_transform", None)
        sign = -1 if getattr(config, "flip_target", False) else 1
        sources = sources | _one_hot_sources(member.cpu_preprocessor, sources)
        encoding = Encoding(
            family=model.cfg.family,
            task=self.task,
            columns=self.columns,
            kept=tuple(_label(feature, sources) for feature in schema.features),
            classes=self._classes(config, y) if self.task == "classification" else None,
            to_units=on_tensors(target and target.inverse_transform, before=sign),
            from_units=on_tensors(target and target.transform, after=sign),
            member=number,
        )
        n_fitted, subsets = self.estimator.n_train_samples_, self.ensemble.subsample_row_indices
        context = np.arange(n_fitted) if subsets is None else subsets[number]
        ids = np.concatenate([context, n_fitted + np.arange(len(X_test))])
        return Inputs(x.transpose(0, 1).float(), y[None], encoding=encoding, row_ids=ids)

    def _classes(self, config: Any, y: Tensor) -> np.ndarray:
        classes, codes = self.estimator.classes_, config.class_permutation
        if len(y.unique()) < len(classes):
            self.refuse("a member whose subsampled rows lack a class")
        return classes if codes is None else classes[np.argsort(codes)]

    def _sources(self) -> dict[str, Hashable]:
        """The user's column behind each name in the estimator's schema."""
        estimator, columns = self.estimator, self.columns
        names = estimator.inferred_feature_schema_.feature_names
        expanders = (estimator.date_transformer_, estimator.text_transformer_)
        expanded = [e.fitted_columns_ for e in expanders if e is not None and e.fitted_columns_]
        if not expanded and estimator.group_col is None:
            return dict(zip(names, columns, strict=True))
        # Dates and text become several columns, which go last.
        sources: dict[str, Hashable] = {f"input_{column}": column for column in columns}
        order: list[Hashable] = list(columns)
        for fitted in expanded:
            made = {f"input_{n}": order[i] for i, one in fitted.items() for n in one.output_names}
            order = [c for i, c in enumerate(order) if i not in fitted] + list(made.values())
            sources |= made
        return sources


def _one_hot_sources(pipeline: Any, sources: dict[str, Hashable]) -> dict[str, Hashable]:
    """The estimator numbers its one-hot columns, and forgets which column each came from."""
    schema = pipeline.initial_feature_schema_
    for step, modalities in pipeline.steps:
        parts = getattr(getattr(step, "categorical_transformer_", None), "transformers_", ())
        for name, encoder, chosen in parts:
            if name == "one_hot_encoder" and len(chosen) and not modalities:
                widths = [1 if len(c) == 2 else len(c) for c in encoder.categories_]
                origins = (_label(schema.features[i], sources) for i in np.repeat(chosen, widths))
                return {f"{name}_{i}": origin for i, origin in enumerate(origins)}
        if not modalities:  # the step takes every column
            schema = getattr(step, "feature_schema_updated_", schema)
    return {}


def _label(feature: Any, sources: dict[str, Hashable]) -> Hashable:
    name = feature.ancestor or feature.name
    if name in sources:
        return sources[name]
    kind, _, number = name.partition("_")
    return ADDED[kind].format(number) if kind in ADDED else f"<{name}, of unknown origin>"
