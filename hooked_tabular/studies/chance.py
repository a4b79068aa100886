"""Whether a table's clean run can be told from chance. If not, it is shown and not pooled.

Effects are divided by the clean score, so one table with a score near zero outweighs all others.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from sklearn.metrics import r2_score, roc_auc_score

from hooked_tabular import metrics
from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies.wording import number

LEVEL = 0.01
"""How often each of the two tests lets chance through."""
N_BATCHES, BATCH = 20, 100
"""Random draws for each test, in batches so that many test rows take little memory."""
SCORE_FLOOR = 1e-6
"""The least that a clean score counts for, when effects are divided by it."""
PREFIXES: dict[metrics.Reduce, str] = {"median": "", "balanced": "balanced_"}
"""What the fields of each reducer's clean score start with."""


def skill_name(task: str) -> str:
    return "R²" if task == "regression" else "AUC"


def skill(model: HookedTabularTransformer, inputs: Inputs, output: Output) -> float:
    """R², or the mean AUC of each class against the rest, which one class alone does not have."""
    truth, predicted = _truth_and_prediction(model, inputs, output)
    if model.cfg.task == "regression":
        return float(r2_score(truth, predicted))
    if len(classes := np.unique(truth)) < 2:
        return np.nan
    return float(np.mean([roc_auc_score(truth == c, predicted[:, c]) for c in classes]))


def assess(
    model: HookedTabularTransformer, inputs: Inputs, output: Output, seed: int
) -> dict[str, float]:
    """The clean run's skill with its p-value, and each clean score with its 99% interval."""
    rng, classify = np.random.default_rng(seed), model.cfg.task == "classification"
    truth, predicted = _truth_and_prediction(model, inputs, output)
    found = {"skill": skill(model, inputs, output), "p_value": _p_value(truth, predicted, rng)}
    scores = metrics.scorer(model, inputs)(output)[0].cpu().double().numpy()
    groups = {"": [scores]}
    if classify:
        groups[PREFIXES["balanced"]] = [scores[truth == c] for c in np.unique(truth)]
    for prefix, parts in groups.items():
        draws = [_resampled_medians(x, rng) for x in parts]
        low, high = np.quantile(np.mean(draws, axis=0), [LEVEL / 2, 1 - LEVEL / 2])
        clean = np.mean([np.median(x) for x in parts])
        found |= {f"{prefix}clean": clean, f"{prefix}clean_low": low, f"{prefix}clean_high": high}
    return {name: float(value) for name, value in found.items()}


def not_pooled(
    facts: Mapping[str, Mapping[str, Any]], task: str, reduce: metrics.Reduce = "median"
) -> dict[str, str]:
    """Why each table that is at chance is so. `facts` has what `assess` found, by table."""
    reasons = {}
    for name, found in facts.items():
        clean, low, high = (found[f"{PREFIXES[reduce]}clean{end}"] for end in ("", "_low", "_high"))
        if np.isnan(found["skill"]):
            reasons[name] = "Its test rows are too few or too alike to score the predictions."
        elif found["p_value"] > LEVEL:
            reasons[name] = (
                f"The model's predictions ({skill_name(task)} {number(found['skill'])}) cannot be "
                f"told from guesses: {number(found['p_value'], '.1%')} of random reorderings of "
                f"the true answers fit them as well, and the limit is {LEVEL:.0%}."
            )
        elif low <= 0 <= high:
            reasons[name] = (
                f"Its score, {number(clean)}, cannot be told from zero ({1 - LEVEL:.0%} interval "
                f"{number(low)} to {number(high)}), so changes cannot be measured as shares of it."
            )
    return reasons


def table_lines(
    facts: Mapping[str, Mapping[str, Any]], at_chance: Mapping[str, str]
) -> pd.DataFrame:
    """The content of `tables.csv`."""
    return pd.DataFrame(
        {"table": name, **found, "dropped": ", ".join(found["dropped"])}
        | {"pooled": name not in at_chance}
        for name, found in facts.items()
    )


@torch.no_grad()
def _truth_and_prediction(
    model: HookedTabularTransformer, inputs: Inputs, output: Output
) -> tuple[np.ndarray, np.ndarray]:
    """Targets in the user's units, or class codes and each class's probability."""
    assert inputs.y_test is not None
    truth, predicted = inputs.y_test[0].cpu(), model.decode(output, inputs)[0].cpu().double()
    regress = model.cfg.task == "regression"
    return inputs.original_labels(truth) if regress else truth.long().numpy(), predicted.numpy()


def _p_value(truth: np.ndarray, predicted: np.ndarray, rng: np.random.Generator) -> float:
    """How often the skill is as high with the test labels shuffled."""
    if predicted.ndim == 1:  # of the terms of R², a shuffle changes only this product
        left, right = (truth - truth.mean())[:, None], (predicted - predicted.mean())[:, None]
    else:  # an AUC is the sum of its class's ranks, scaled and shifted
        members = truth[:, None] == np.arange(predicted.shape[1])
        n_pairs = members.sum(axis=0) * (~members).sum(axis=0)
        left, right = members / n_pairs.clip(1), rankdata(predicted, axis=0)
    found = (left * right).sum()
    orders = (rng.random((BATCH, len(truth))).argsort() for _ in range(N_BATCHES))
    shuffled = np.concatenate([np.tensordot(left[order], right) for order in orders])
    return (1 + np.sum(~(shuffled < found - 1e-9 * abs(found)))) / (1 + len(shuffled))


def _resampled_medians(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    batches = (rng.choice(scores, (BATCH, len(scores))) for _ in range(N_BATCHES))
    return np.concatenate([np.median(batch, axis=1) for batch in batches])
