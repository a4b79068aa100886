"""What only the `tabpfn` package can supply: gated downloads, its cache and its column codes."""

from pathlib import Path

from torch import Tensor

from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading.registry import Source


def cache_path(source: Source) -> Path:
    """Where the publisher's own estimators keep this file."""
    from tabpfn.model_loading import get_cache_dir

    return get_cache_dir() / source.weights


def fetch(source: Source) -> Path:
    """The licence gate is in the publisher's download function, so nothing else may download."""
    from tabpfn.constants import ModelVersion
    from tabpfn.model_loading import download_model

    path = cache_path(source)
    if path.exists():
        return path
    try:
        result = download_model(
            path,
            version=ModelVersion(source.gate),
            which="regressor" if "-regressor-" in source.weights else "classifier",
            model_name=source.weights,
        )
    except OSError as error:  # the cache cannot be written
        result = [error]
    if result != "ok":
        reasons = "\n".join(map(str, result))
        raise CheckpointError(
            f"Could not download {source.weights}. The tabpfn package says:\n\n{reasons}\n\n"
            f"These weights need Prior Labs' licence {source.licence.name}. Log in at "
            "https://ux.priorlabs.ai, accept it on the Licenses tab, and set TABPFN_TOKEN to your "
            "API key. If you have a copy, pass its local path in place of the name."
        )
    return path


def column_codes() -> Tensor:
    from tabpfn.architectures.shared.column_embeddings import load_column_embeddings

    return load_column_embeddings()


PACKAGED = {"embed.packaged_codes": column_codes}
"""The tensors of ours that no published checkpoint holds."""
