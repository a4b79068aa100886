"""The models that load by name. Revisions and hashes are as third parties recorded them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hooked_tabular.core.config import Task

BUNDLED = Path(__file__).parents[2] / "weights"
BUNDLED_NAMES = (
    "mini-classifier",
    "mini-regressor",
    "mini-prenorm-classifier",
    "mini-staged-classifier",
)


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
    revision: str | None = None
    """The repository's commit to download from. Without one, its newest."""
    sha256: str | None = None
    """That of the weights. Any other file is refused."""

    @property
    def files(self) -> list[str]:
        """The weights last. A safetensors file has its config beside it."""
        config = self.weights.replace("model.safetensors", "config.json")
        return list(dict.fromkeys([config, self.weights]))


APACHE = Licence("Apache-2.0")
BSD = Licence("BSD-3-Clause")
OPEN_MDW = Licence("OpenMDW-1.1")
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
LIMIX_16M = Source("stable-ai/LimiX-16M", "LimiX-16M.ckpt", 66, STABLE_AI)
LIMIX_1_2M = Source("stable-ai/LimiX-1_2M", "LimiX-1_2M.ckpt", 10, STABLE_AI)
LIMIX_1_16M = Source("stable-ai/LimiX-1_16M", "LimiX-1_16M.ckpt", 66, STABLE_AI)
TABFM_1_0, TABFM_1_1 = "google/tabfm-1.0.0-pytorch", "google/tabfm-1.1.0-pytorch"
KINDS = ("classifier", "regressor")
KUMO_MEGABYTES = {"small": (110, 114), "medium": (246, 250), "large": (855, 863)}
TABDPT = {
    "1.1": Source("Layer6/TabDPT", "tabdpt1_1.safetensors", 308, APACHE),
    "1.2": Source("Layer6/TabDPT", "tabdpt1_2.safetensors", 254, APACHE),
    "1.3": Source("Layer6/TabDPT", "tabdpt1_3.safetensors", 252, APACHE),
}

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
    "limix-1-2m-classifier": LIMIX_1_2M,
    "limix-1-2m-regressor": LIMIX_1_2M,
    "limix-1-16m-classifier": LIMIX_1_16M,
    "limix-1-16m-regressor": LIMIX_1_16M,
    "mitra-classifier": Source("autogluon/mitra-classifier", "model.safetensors", 303, APACHE),
    "mitra-regressor": Source("autogluon/mitra-regressor", "model.safetensors", 303, APACHE),
    "mitra-v2-classifier": Source("autogluon/mitra-classifier-2", "model.safetensors", 303, APACHE),
    "mitra-v2-regressor": Source("autogluon/mitra-regressor-2", "model.safetensors", 307, APACHE),
    "tabicl-v1-classifier": Source(TABICL, "tabicl-classifier-v1-20250208.ckpt", 108, BSD),
    "tabicl-v1.1-classifier": Source(TABICL, "tabicl-classifier-v1.1-20250506.ckpt", 108, BSD),
    "tabicl-v2-classifier": Source(TABICL, "tabicl-classifier-v2-20260212.ckpt", 110, BSD),
    "tabicl-v2-regressor": Source(TABICL, "tabicl-regressor-v2-20260212.ckpt", 114, BSD),
    **{f"tabdpt-{v}-{kind}": source for v, source in TABDPT.items() for kind in KINDS},
    **{
        f"kumo-{size}-{kind}": Source(
            "nvidia/Kumo-Tabular", f"{size}/{kind}.pt", megabytes, OPEN_MDW
        )
        for size, both in KUMO_MEGABYTES.items()
        for kind, megabytes in zip(KINDS, both, strict=True)
    },
    "tabfm-1.0-classifier": Source(TABFM_1_0, "classification/model.safetensors", 6558, TABFM),
    "tabfm-1.0-regressor": Source(TABFM_1_0, "regression/model.safetensors", 6591, TABFM),
    "tabfm-1.1-classifier": Source(TABFM_1_1, "classification/model.safetensors", 820, TABFM),
    "tabfm-1.1-regressor": Source(TABFM_1_1, "regression/model.safetensors", 820, TABFM),
}

# By the start of a name.
REVISIONS = {
    "kumo-": "v1.0.1",
    "mitra-v2-classifier": "edada0d20759c58ada8c8605c25f22f6e98ea5f0",
    "mitra-v2-regressor": "246c7d310fff04296a2388df5f448e3ffe809283",
    "tabdpt-1.2-": "a5ca6e01c0fa09ec68c73e958e5199d1932abb3a",
    "tabdpt-1.3-": "a5ca6e01c0fa09ec68c73e958e5199d1932abb3a",
    "limix-2m-": "641d8b81e1c8b1b0e51cb4ae47de22c4844d7a1e",
    "limix-16m-": "55a7699eb81c78db2a1ed1d5bc80c8391c0ee051",
    "limix-1-16m-": "3a7c18ac7876fa0f4418cc077abc12630c4fefbf",
    "tabicl-v2-": "4dcd344ece2c00be9e831fdd35bed57b5ad83e19",
    "tabfm-1.0-": "77cb9cc1b4fd3a9c77fbb9552c218200bb4dab83",
    "tabfm-1.1-": "d7cfd3b8d184d7c8fed4210aeba9e1c967d45f2a",
}
HASHES = {
    "tabpfn-v2-classifier": "f65a35685aeef42e31b796d9bfa34e68d6fc780bc98e7bff7763802964cf435f",
    "tabpfn-v3-classifier": "d0d865d54dfbc524f5703104be90620182dca7e5fb2c16de72e9959ea18f3988",
    "tabpfn-v3-regressor": "311ce18d97e9533d8585eaadafe040fbdd8070533209ed8696641dadc97a7301",
    "tabpfn-v3.5-classifier": "ece4d67eadfea42eb0e610df5189bea60cb7f31073d81e9c7a019b76eacf0be3",
    "tabpfn-v3.5-regressor": "ece4d67eadfea42eb0e610df5189bea60cb7f31073d81e9c7a019b76eacf0be3",
    "tabpfn-v3.5-multiclass-": "4f1e155b09ae1c9860c75cd0a16f811b7431ddac4cb8022ee5e4498070f44149",
    "tabpfn-v3.5-fast-": "14e0b81285bca7a6d1ef121169f27f651f76dff49cad6c0b8779d5c836018550",
    "limix-16m-": "ee6d6ae865821ca790a40a0199d09a662f4509da5e4c26535809432e599e7a52",
    "limix-1-16m-": "0862b8aacc4669ead009ad418c83d33c143396b7aeec069e7d0d667aa70a168a",
    "mitra-v2-classifier": "5ffab0e2cf52f61c5b7c7eb1e8542996736d1023a0212190cc09abc2119a1e09",
    "mitra-v2-regressor": "8c90b8f281a793f9feb19f8fc3c5529c58ac844dd7ffc690a0fdbb96fae0967c",
    "tabdpt-1.2-": "06680220fd66c4524051706b98c1c659a674d19d3a766cd0bb276505e99faccd",
    "tabdpt-1.3-": "97dc3b60bfad6b42ec1a07b7e121d86b0fc7c9fd67c8d2eaac3d815da197eacb",
    "tabicl-v2-classifier": "bdc7dbd5e4ff21f8f0456fcf90c6b7cdf72dbea960f2d05b19bec19f9b3d4ed0",
    "tabicl-v2-regressor": "0db9cb538f114e79026bf08f45f41ad8dd7ad2de2aaca9a5ca8cd3bd9748ae7a",
}


def _pinned(name: str, source: Source) -> Source:
    pins: dict[str, Any] = {
        field: value
        for field, known in (("revision", REVISIONS), ("sha256", HASHES))
        for start, value in known.items()
        if name.startswith(start)
    }
    return replace(source, **pins)


MODELS = {name: _pinned(name, source) for name, source in MODELS.items()}


def task_of(name: str) -> Task:
    return "classification" if name.endswith("-classifier") else "regression"
