"""What every version of TabPFN has in common: cell cleaning, settings and key names."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.norm import NormStyle
from hooked_tabular.core.config import Task
from hooked_tabular.data import reshaping, scaling
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.families.shared.keymap import Key, dense, into_heads, out_of_heads, under

Columns = Float[Tensor, "batch row *column"]

POSITIVE_INFINITY_FLAG, NEGATIVE_INFINITY_FLAG = 2.0, 4.0
TEMPERATURE = 0.9
CLASSIFIER_CLIP_SIGMAS = 12.0
REGRESSOR_TRANSFORMS = {"2": "quantile_uni", "2.5": "quantile_uni_coarse"}
"""For files that list no members. Their classifiers have a member without a transform."""
RMS_NORM = NormStyle("rms", torch.finfo(torch.float32).eps, weight=True)


def flags(x: Columns) -> Columns:
    """What kind of non-finite value each cell holds, or 0."""
    return (
        cells.NAN_FLAG * x.isnan()
        + POSITIVE_INFINITY_FLAG * x.isposinf()
        + NEGATIVE_INFINITY_FLAG * x.isneginf()
    )


def standardised(x: Columns, n_context: int) -> Columns:
    """Finite cells in the context's standard deviations, clipped."""
    centred, variance = cells.centre(x, n_context)
    x = centred / (cells.deviation(variance, 1) + torch.finfo(x.dtype).eps)
    return x.clamp(-cells.CELL_LIMIT, cells.CELL_LIMIT)


def settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The estimator's temperature and outlier clip, which files carry from version 2.6 on."""
    stored = checkpoint.inference_config
    return {
        "temperature": stored.get("SOFTMAX_TEMPERATURE", TEMPERATURE),
        "clip_sigmas": stored.get("OUTLIER_REMOVAL_STD", "auto"),
    }


def column_transform(checkpoint: Checkpoint, task: Task, version: str) -> str | None:
    """None if a member of the file's ensemble leaves its columns alone; else the first one's."""
    members = checkpoint.inference_config.get("PREPROCESS_TRANSFORMS")
    if not members:
        return REGRESSOR_TRANSFORMS.get(version) if task == "regression" else None
    names = [member["name"] for member in members]
    return None if "none" in names else names[0]


def recipe(
    task: Task, clip_sigmas: float | str | None, transform: str | None = None
) -> scaling.Recipe:
    """With "auto", only a classifier's cells are clipped."""
    if clip_sigmas == "auto":
        clip_sigmas = CLASSIFIER_CLIP_SIGMAS if task == "classification" else None
    steps: list[scaling.Step] = [scaling.neutralise_single_values, *reshaping.steps(transform)]
    if clip_sigmas is not None:
        steps.append(partial(scaling.soft_clip, sigmas=float(clip_sigmas)))
    # The network standardises again, but in float32, which large offsets would not survive.
    return scaling.Recipe((*steps, scaling.standardise), scaling.standardise, reads_gaps=True)


def attention_keys(source: str, target: str) -> list[Key]:
    keys = [into_heads(f"{letter}_projection", letter.upper())[0] for letter in "qkv"]
    return under(f"{source}.", f"{target}.", [*keys, out_of_heads("out_projection")[0]])


def mlp_keys(source: str, target: str) -> list[Key]:
    return [*dense(f"{source}.0", f"{target}.W_in"), *dense(f"{source}.2", f"{target}.W_out")]
