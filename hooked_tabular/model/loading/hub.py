"""Fetching a registered model's files."""

from pathlib import Path

from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading import prior_labs
from hooked_tabular.model.loading.registry import BUNDLED, Source


def fetch(source: Source) -> Path:
    """The local path of the weights, with any other file beside them; downloaded once."""
    if source.repo is None:
        return BUNDLED / source.weights
    if source.gate:
        return prior_labs.fetch(source)
    return [_download(source.repo, file, source.weights) for file in source.files][-1]


def is_cached(source: Source) -> bool:
    """Whether `fetch` would need no download. Asks no server."""
    from huggingface_hub import try_to_load_from_cache

    if source.gate:
        return prior_labs.cache_path(source).exists()
    repo = source.repo
    return repo is None or all(
        isinstance(try_to_load_from_cache(repo, f), str) for f in source.files
    )


def _download(repo: str, file: str, weights: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the OS's
        # It reports a refusal or a dead connection as a cache miss, with the reason as the cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        reason = " ".join(str(cause or error).split())
        raise CheckpointError(
            f"Could not download {file} from the Hugging Face repository {repo}: {reason}\n"
            "If you have a copy, pass its local path in place of the name: "
            f'from_pretrained("/path/to/{weights}"), or --model on the command line.'
        ) from error
