"""`attach`: swapping our model into a fitted estimator, and out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from hooked_tabular.core.config import Task
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.model.loading.load import build
from hooked_tabular.upstream.estimators.adapter import Adapter
from hooked_tabular.upstream.estimators.attached import AttachedModel, column_names
from hooked_tabular.upstream.estimators.tabicl import TabICLAdapter
from hooked_tabular.upstream.estimators.tabpfn import TabPFNAdapter

ADAPTERS: dict[str, tuple[type[Adapter], Task]] = {
    "TabPFNClassifier": (TabPFNAdapter, "classification"),
    "TabPFNRegressor": (TabPFNAdapter, "regression"),
    "TabICLClassifier": (TabICLAdapter, "classification"),
    "TabICLRegressor": (TabICLAdapter, "regression"),
}
PREDICTING = ("predict", "predict_proba", "predict_logits", "predict_raw_logits")


@contextmanager
def attach(estimator: Any) -> Iterator[AttachedModel]:
    """A scope in which a fitted TabPFN or TabICL estimator predicts through the model yielded.

    The estimator keeps its own preprocessing and ensembling, and the model's hooks apply to its
    `predict` and `predict_proba`. It is left as it was, even after an exception.
    """
    adapter = _adapter_for(estimator)
    try:
        checkpoint = adapter.checkpoint()
        model = build(AttachedModel, checkpoint, adapter.task, adapter.device, torch.float32)
    except CheckpointError as error:
        adapter.refuse(f"this network: {error}")
    swapped = adapter.replacements(model) | {n: partial(_blocked, n) for n in adapter.blocked}
    if getattr(estimator, "feature_names_in_", None) is None:
        methods = (name for name in PREDICTING if hasattr(estimator, name))
        swapped |= {name: partial(_naming_columns, getattr(estimator, name)) for name in methods}
    state = vars(estimator)
    before = {name: state[name] for name in swapped.keys() & state.keys()}
    try:
        state.update(swapped)
        model.adapter = adapter
        yield model
    finally:
        model.adapter = None
        for name in swapped.keys() - before.keys():
            state.pop(name, None)
        state.update(before)


def _adapter_for(estimator: Any) -> Adapter:
    for kind in type(estimator).__mro__:
        known = ADAPTERS.get(kind.__name__)
        if known is None or kind.__module__.split(".")[0] != known[0].package:
            continue
        adapter, task = known
        if "fit" in vars(estimator):
            raise InputError(f"This {kind.__name__} is attached already.")
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            raise InputError(f"This {kind.__name__} is not fitted. Call fit first.") from None
        return adapter(estimator, task)
    kind = type(estimator)
    raise InputError(
        f"attach takes a {', '.join(ADAPTERS)}, not a {kind.__module__}.{kind.__name__}. "
        "Of a pipeline, attach the last step."
    )


def _naming_columns(predict: Callable[..., Any], X: Any, *args: Any, **kwargs: Any) -> Any:
    """An estimator keeps only names that are text, so any others are read off the test rows."""
    token = column_names.set(tuple(getattr(X, "columns", ())))
    try:
        return predict(X, *args, **kwargs)
    finally:
        column_names.reset(token)


def _blocked(method: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(f"{method}() would not run through the hooks. Call it outside attach().")
