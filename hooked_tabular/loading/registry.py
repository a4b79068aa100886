"""The models that load by name. A name means one file, for ever."""

from dataclasses import dataclass
from pathlib import Path

BUNDLED = Path(__file__).parent.parent / "weights"


@dataclass(frozen=True)
class Source:
    """Where a model's files are: in a Hugging Face repository, or without one, in this package."""

    repo: str | None
    files: tuple[str, ...]
    """The weights come last."""
    megabytes: float
    licence: str


PRIOR_LABS = 'Prior Labs License 1.1: Apache-2.0, and credit "Built with PriorLabs-TabPFN"'

MODELS = {
    "mini-classifier": Source(None, ("mini-classifier/model.safetensors",), 1.7, "Apache-2.0"),
    "mini-regressor": Source(None, ("mini-regressor/model.safetensors",), 1.8, "Apache-2.0"),
    "tabpfn-v2-classifier": Source(
        "Prior-Labs/TabPFN-v2-clf", ("tabpfn-v2-classifier.ckpt",), 29, PRIOR_LABS
    ),
    "tabpfn-v2-finetuned-classifier": Source(
        "Prior-Labs/TabPFN-v2-clf",
        ("tabpfn-v2-classifier-finetuned-zk73skhh.ckpt",),
        29,
        PRIOR_LABS,
    ),
    "tabpfn-v2-regressor": Source(
        "Prior-Labs/TabPFN-v2-reg", ("tabpfn-v2-regressor.ckpt",), 44, PRIOR_LABS
    ),
}
