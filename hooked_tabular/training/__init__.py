"""Training small models from scratch, as the bundled ones were."""

from hooked_tabular.training.loop import mini_config, train

__all__ = ["mini_config", "train"]
