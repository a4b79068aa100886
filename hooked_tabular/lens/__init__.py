"""Decoding the stream at every depth. Depth 0 is the input of `blocks.0`."""

from hooked_tabular.lens.logit import logit_lens
from hooked_tabular.lens.tuned import TunedLens

__all__ = ["TunedLens", "logit_lens"]
