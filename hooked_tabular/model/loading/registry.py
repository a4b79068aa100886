"""The models that load by name. A name means one file, for ever."""

from dataclasses import dataclass
from pathlib import Path

from hooked_tabular.core.config import Task

BUNDLED = Path(__file__).parents[2] / "weights"
BUNDLED_NAMES = ("mini-classifier", "mini-regressor", "mini-staged-classifier")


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
    gate: str | None = None
    """For weights behind Prior Labs' licence gate, the version that its download function takes."""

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

TABICL = "jingang/TabICL"
LIMIX_2M = Source("stable-ai/LimiX-2M", "LimiX-2M.ckpt", 10, STABLE_AI)
LIMIX_16M = Source("stableai-org/LimiX-16M", "LimiX-16M.ckpt", 66, STABLE_AI)
TABFM_1_0, TABFM_1_1 = "google/tabfm-1.0.0-pytorch", "google/tabfm-1.1.0-pytorch"

GATED_TERMS = "Non-commercial use only. Accept it with Prior Labs before the first download."
GATED = {
    "v2.5": ("Prior-Labs/tabpfn_2_5", Licence("tabpfn-2.5-license-v1.1", GATED_TERMS)),
    "v2.6": ("Prior-Labs/tabpfn_2_6", Licence("tabpfn-2.6-license-v1.0", GATED_TERMS)),
    "v3": ("Prior-Labs/tabpfn_3", Licence("tabpfn-3-license-v1.0", GATED_TERMS)),
    "v3.5": ("Prior-Labs/tabpfn_3_5", Licence("tabpfn-3-5-license-v1.0", GATED_TERMS)),
}


def _gated(version: str, file: str, megabytes: float) -> Source:
    repo, licence = GATED[version.removesuffix("-fast")]
    return Source(repo, file, megabytes, licence, gate=version)


def _endings(version: str, *variants: str) -> dict[str, str]:
    """The default file and its alternatives: what each adds to our name and to the file's."""
    others = {"-" + name.replace("_", "-").lower(): f"-{version}_{name}" for name in variants}
    return {"": f"-{version}_default", **others}


def _tabpfn(version: str, kind: str, size: float, endings: dict[str, str]) -> dict[str, Source]:
    """Alternatives are listed with the default file's size."""
    sources = {}
    for variant, ending in endings.items():
        file = f"tabpfn-{version}-{kind}{ending}.ckpt"
        repo = "Prior-Labs/TabPFN-v2-" + ("clf" if kind == "classifier" else "reg")
        source = (
            _gated(version, file, size)
            if version in GATED
            else Source(repo, file, size, PRIOR_LABS)
        )
        sources[f"tabpfn-{version}{variant}-{kind}"] = source
    return sources


FINETUNED_V2 = {
    "gn2p4bpt": "xp6f0iqb",
    "llderlii": "oyd7ul21",
    "od3j1g5m": "4svepuy5",
    "vutqq28w": "boexhu6h",
    "znskzxi4": "tvvss6bp",
}
TABPFN_V2_CLASSIFIERS = {
    "-finetuned": "-finetuned-zk73skhh",
    "-default": "-v2_default",
    **{f"-{run}": f"-{run}" for run in FINETUNED_V2},
    **{f"-{run}-finetuned": f"-finetuned-{run}-{tuned}" for run, tuned in FINETUNED_V2.items()},
}
TABPFN_V2_REGRESSORS = {
    "-default": "-v2_default",
    **{f"-{run}": f"-{run}" for run in ("09gpqh39", "2noar4o2", "wyl4o83o")},
}
TABPFN_V2_5_CLASSIFIERS = (
    "default-2",
    "large-features-L",
    "large-features-XL",
    "large-samples",
    "real",
    "real-large-features",
    "real-large-samples-and-features",
    "variant",
)
TABPFN_V2_5_REGRESSORS = (
    "low-skew",
    "quantiles",
    "real",
    "real-variant",
    "small-samples",
    "variant",
)
TABPFN_V3_CLASSIFIERS = ("20260417_binary", "20260417_multiclass", "20260506_ood")
TABPFN_V3_REGRESSORS = ("20260417_mediumdata", "20260506_timeseries", "20260506_ood")
TABPFN_V3_5 = _gated("v3.5", "tabpfn-v3.5-20260909.safetensors", 876)
TABPFN_V3_5_MULTICLASS = _gated("v3.5", "tabpfn-v3.5-20260909_multiclass.safetensors", 876)
TABPFN_V3_5_FAST = _gated("v3.5-fast", "tabpfn-v3.5-fast-20260909.safetensors", 334)

MODELS = {
    **{name: Source(None, f"{name}/model.safetensors", 2, APACHE) for name in BUNDLED_NAMES},
    **_tabpfn("v2", "classifier", 29, {"": "", **TABPFN_V2_CLASSIFIERS}),
    **_tabpfn("v2", "regressor", 44, {"": "", **TABPFN_V2_REGRESSORS}),
    **_tabpfn("v2.5", "classifier", 43, _endings("v2.5", *TABPFN_V2_5_CLASSIFIERS)),
    **_tabpfn("v2.5", "regressor", 41, _endings("v2.5", *TABPFN_V2_5_REGRESSORS)),
    **_tabpfn("v2.6", "classifier", 43, _endings("v2.6")),
    **_tabpfn("v2.6", "regressor", 52, _endings("v2.6")),
    **_tabpfn("v3", "classifier", 213, _endings("v3", *TABPFN_V3_CLASSIFIERS)),
    **_tabpfn("v3", "regressor", 233, _endings("v3", *TABPFN_V3_REGRESSORS)),
    "tabpfn-v3.5-classifier": TABPFN_V3_5,
    "tabpfn-v3.5-regressor": TABPFN_V3_5,
    "tabpfn-v3.5-multiclass-classifier": TABPFN_V3_5_MULTICLASS,
    "tabpfn-v3.5-multiclass-regressor": TABPFN_V3_5_MULTICLASS,
    "tabpfn-v3.5-fast-classifier": TABPFN_V3_5_FAST,
    "tabpfn-v3.5-fast-regressor": TABPFN_V3_5_FAST,
    "limix-2m-classifier": LIMIX_2M,
    "limix-2m-regressor": LIMIX_2M,
    "limix-16m-classifier": LIMIX_16M,
    "limix-16m-regressor": LIMIX_16M,
    "mitra-classifier": Source("autogluon/mitra-classifier", "model.safetensors", 303, APACHE),
    "mitra-regressor": Source("autogluon/mitra-regressor", "model.safetensors", 303, APACHE),
    "mitra-v2-classifier": Source("autogluon/mitra-classifier-2", "model.safetensors", 303, APACHE),
    "mitra-v2-regressor": Source("autogluon/mitra-regressor-2", "model.safetensors", 307, APACHE),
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
