"""Scores of a run: one per test row, and higher is better.

A metric is `metric(prediction, target)`. A classifier gives it logits and the index of each true
class. A regressor gives it point predictions and targets, both standardised by the context's
targets. No temperature is applied.
"""

from collections.abc import Callable
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Layout
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer

__all__ = [
    "log_probability",
    "logit_margin",
    "negative_squared_error",
    "probability",
    "reduce_scores",
    "scorer",
    "true_logit",
]

Scores = Float[Tensor, "batch test_row"]
Classes = Int[Tensor, "batch test_row"]
Reduce = Literal["median", "mean", "balanced"] | None
REDUCERS = ("median", "mean", "balanced", None)
Metric = Callable[[Tensor, Tensor], Scores]


def true_logit(logits: Output, target: Classes) -> Scores:
    """The true class's logit. A shift common to all classes moves it, and not the prediction."""
    if target.is_floating_point():
        raise InputError("This metric scores classes, and the model is a regressor.")
    return logits.gather(-1, target[..., None])[..., 0]


def logit_margin(logits: Output, target: Classes) -> Scores:
    """The true class's logit minus the best other one."""
    true = true_logit(logits, target)
    return true - logits.scatter(-1, target[..., None], -torch.inf).amax(dim=-1)


def log_probability(logits: Output, target: Classes) -> Scores:
    """The log-probability of the true class."""
    return true_logit(logits.log_softmax(dim=-1), target)


def probability(logits: Output, target: Classes) -> Scores:
    """The probability of the true class. It is bounded, so wrong test labels sway it little."""
    return true_logit(logits.softmax(dim=-1), target)


def negative_squared_error(prediction: Scores, target: Scores) -> Scores:
    """Minus the squared error, in variances of the context's target. A regressor's default."""
    if not target.is_floating_point():
        raise InputError("This metric scores quantities, and the model is a classifier.")
    return -(prediction - target).square()


def scorer(
    model: HookedTabularTransformer, inputs: Inputs, metric: Metric | None = None
) -> Callable[[Output], Scores]:
    """A function from the model's output to its scores against the test labels of `inputs`."""
    if inputs.y_test is None:
        raise InputError("Scoring needs the test rows' labels: give the table a y_test.")
    readout = model.unembed.readout
    if readout is None:
        if min(map(len, inputs.classes)) < 2:
            raise InputError("The context has only one class, so there is nothing to score.")
        against = prediction_scorer(inputs.class_index(inputs.y_test), None, metric)
    else:
        against = prediction_scorer(inputs.y_test, inputs.y_context.float(), metric)

    def score(output: Output) -> Scores:
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        return against(output if readout is None else readout(output))

    return score


def prediction_scorer(
    target: Classes | Scores,
    context_targets: Float[Tensor, "batch context_row"] | None,
    metric: Metric | None,
) -> Callable[[Tensor], Scores]:
    """The same from logits, or, given a regressor's context, from predictions in its units."""
    chosen = metric or (logit_margin if context_targets is None else negative_squared_error)
    if context_targets is not None:
        std, mean = torch.std_mean(context_targets, dim=1, correction=0, keepdim=True)
        if (std == 0).any():
            raise InputError("The context's target is constant, so errors cannot be standardised.")
        target = (target - mean) / std

    def score(prediction: Tensor) -> Scores:
        scores = chosen(
            prediction if context_targets is None else (prediction - mean) / std, target
        )
        if not isinstance(scores, Tensor) or scores.shape != target.shape:
            raise InputError(
                f"A metric must return one score per test row, {tuple(target.shape)}, "
                f"not {tuple(scores.shape) if isinstance(scores, Tensor) else scores!r}."
            )
        return scores

    return score


def labels_at(
    inputs: Inputs, layout: Layout, places: Int[Tensor, " row"]
) -> Float[Tensor, "batch row"] | None:
    """The encoded labels of the rows at these positions, if each of them has one."""
    known = inputs.y_context
    if inputs.y_test is not None:
        known = torch.cat([known, inputs.y_test], dim=1)
    places = places - layout.n_thinking
    return known[:, places] if 0 <= places.min() <= places.max() < known.shape[1] else None


def check_reduce(reduce: Reduce, has_classes: bool) -> None:
    check_choice("reduce", reduce, REDUCERS)
    if reduce == "balanced" and not has_classes:
        raise InputError('reduce="balanced" needs classes, and the model is a regressor.')


def reduce_scores(
    scores: Float[Tensor, "*run test_row"], reduce: Reduce, classes: Int[Tensor, " test_row"] | None
) -> Tensor:
    """Combine scores over test rows; None keeps them.

    "median" is NumPy's. It follows the majority class, so "balanced" takes the median within each
    true class and then the mean over classes.
    """
    check_reduce(reduce, classes is not None)
    if reduce == "balanced" and classes is not None:
        medians = [scores[..., classes == c].quantile(0.5, dim=-1) for c in classes.unique()]
        return torch.stack(medians).mean(dim=0)
    if reduce == "median":
        return scores.quantile(0.5, dim=-1)
    return scores if reduce is None else scores.mean(dim=-1)
