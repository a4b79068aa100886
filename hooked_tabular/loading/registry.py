"""The models that load by name. A name means one file, for ever."""

from dataclasses import dataclass
from pathlib import Path

from hooked_tabular.config import Task

BUNDLED = Path(__file__).parent.parent / "weights"


@dataclass(frozen=True)
class Licence:
    name: str
    terms: str = ""
    """What a user must know beyond a permissive licence's usual terms."""


@dataclass(frozen=True)
class Source:
    """Where a model is: in a Hugging Face repository, or without one, in this package."""

    repo: str | None
    weights: str
    megabytes: float
    licence: Licence

    @property
    def files(self) -> list[str]:
        """The weights last. A safetensors file has its config beside it."""
        config = self.weights.replace("model.safetensors", "config.json")
        return list(dict.fromkeys([config, self.weights]))


APACHE = Licence("Apache-2.0")
BSD = Licence("BSD-3-Clause")
PRIOR_LABS = Licence(
    "Prior Labs License 1.1", 'Apache-2.0 plus attribution: display "Built with PriorLabs-TabPFN".'
)
STABLE_AI = Licence(
    "Stable AI License 1.0",
    'Apache-2.0 plus attribution: on distribution, display "Built with StableAI LimiX" and begin '
    'the names of derived models with "LimiX". Copies from before September 2026 were for research '
    "only.",
)
TABFM = Licence("tabfm-non-commercial-v1.0", "Non-commercial use only, and no redistribution.")

TABPFN_CLASSIFIERS, TABICL = "Prior-Labs/TabPFN-v2-clf", "jingang/TabICL"
LIMIX_2M = Source("stable-ai/LimiX-2M", "LimiX-2M.ckpt", 10, STABLE_AI)
LIMIX_16M = Source("stableai-org/LimiX-16M", "LimiX-16M.ckpt", 66, STABLE_AI)
TABFM_1_0, TABFM_1_1 = "google/tabfm-1.0.0-pytorch", "google/tabfm-1.1.0-pytorch"

MODELS = {
    "mini-classifier": Source(None, "mini-classifier/model.safetensors", 2, APACHE),
    "mini-regressor": Source(None, "mini-regressor/model.safetensors", 2, APACHE),
    "tabpfn-v2-classifier": Source(TABPFN_CLASSIFIERS, "tabpfn-v2-classifier.ckpt", 29, PRIOR_LABS),
    "tabpfn-v2-finetuned-classifier": Source(
        TABPFN_CLASSIFIERS, "tabpfn-v2-classifier-finetuned-zk73skhh.ckpt", 29, PRIOR_LABS
    ),
    "tabpfn-v2-regressor": Source(
        "Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt", 44, PRIOR_LABS
    ),
    "limix-2m-classifier": LIMIX_2M,
    "limix-2m-regressor": LIMIX_2M,
    "limix-16m-classifier": LIMIX_16M,
    "limix-16m-regressor": LIMIX_16M,
    "mitra-classifier": Source("autogluon/mitra-classifier", "model.safetensors", 303, APACHE),
    "mitra-regressor": Source("autogluon/mitra-regressor", "model.safetensors", 303, APACHE),
    "tabicl-v1-classifier": Source(TABICL, "tabicl-classifier-v1-20250208.ckpt", 108, BSD),
    "tabicl-v1.1-classifier": Source(TABICL, "tabicl-classifier-v1.1-20250506.ckpt", 108, BSD),
    "tabicl-v2-classifier": Source(TABICL, "tabicl-classifier-v2-20260212.ckpt", 110, BSD),
    "tabicl-v2-regressor": Source(TABICL, "tabicl-regressor-v2-20260212.ckpt", 114, BSD),
    "tabfm-1.0-classifier": Source(TABFM_1_0, "classification/model.safetensors", 6558, TABFM),
    "tabfm-1.0-regressor": Source(TABFM_1_0, "regression/model.safetensors", 6591, TABFM),
    "tabfm-1.1-classifier": Source(TABFM_1_1, "classification/model.safetensors", 820, TABFM),
    "tabfm-1.1-regressor": Source(TABFM_1_1, "regression/model.safetensors", 820, TABFM),
}


def task_of(name: str) -> Task:
    return "classification" if name.endswith("-classifier") else "regression"
