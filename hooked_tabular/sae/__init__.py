"""Sparse autoencoders and transcoders: train one, score it, and read its latents.

Attach one with `model.saes`, and its latents are a hook point.
"""

from hooked_tabular.sae.describing import describe
from hooked_tabular.sae.description import Description
from hooked_tabular.sae.dictionary import Dictionary, Home
from hooked_tabular.sae.evaluation import Evaluation, evaluate
from hooked_tabular.sae.loading import load
from hooked_tabular.sae.synthetic import PriorTables
from hooked_tabular.sae.training import fit, train

__all__ = [
    "Description",
    "Dictionary",
    "Evaluation",
    "Home",
    "PriorTables",
    "describe",
    "evaluate",
    "fit",
    "load",
    "train",
]
