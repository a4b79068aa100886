"""Training small models from scratch, as the bundled ones were, and fine-tuning any model."""

from hooked_tabular.training.configs import mini_config
from hooked_tabular.training.loop import train

__all__ = ["mini_config", "train"]
