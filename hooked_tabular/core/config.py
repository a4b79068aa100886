"""The settings that every model has. A family adds its own in a subclass."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hooked_tabular.errors import InputError, check_choice

Task = Literal["classification", "regression"]
TASKS: tuple[Task, ...] = ("classification", "regression")


@dataclass(kw_only=True)
class ModelConfig:
    """Sizes describe `blocks`, the stack that feeds the head.

    Attributes:
        task: "classification" or "regression".
        n_layers: The number of blocks.
        d_model: The width of the stream.
        n_heads: The heads of each attention.
        d_head: The width of each head.
        d_mlp: The neurons of each MLP.
    """

    family: ClassVar[str]
    """The name of the family that builds this config."""
    changeable: ClassVar[tuple[str, ...]] = ("seed", "temperature", "column_transform")
    """The fields that may be set after the config is made."""

    task: Task
    n_layers: int
    d_model: int
    n_heads: int
    d_head: int
    d_mlp: int
    d_out: int
    """The head's outputs: the most classes it can tell apart, or its regression outputs."""
    temperature: float = 1.0
    """Divides the head's logits in `predict`, `predict_proba` and `decode`, and nowhere else."""
    seed: int = 0
    """Seeds the weights of a model that is built from this config, and any column codes."""

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and name not in self.changeable:
            changeable = ", ".join(one for one in self.changeable if one in vars(self))
            raise AttributeError(f"cfg.{name} is fixed once set; only these change: {changeable}.")
        super().__setattr__(name, value)

    def check_classes(self, n_classes: int, which: str = "") -> None:
        if n_classes > self.d_out:
            raise InputError(
                f"The context has {n_classes} classes{which}, and this model can tell apart at "
                f"most {self.d_out}. If the target is a quantity, use a regressor."
            )
