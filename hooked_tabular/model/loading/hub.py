"""Fetching a registered model's files."""

import hashlib
import warnings
from pathlib import Path

from hooked_tabular.errors import CheckpointError
from hooked_tabular.model.loading import prior_labs
from hooked_tabular.model.loading.registry import BUNDLED, Source


def fetch(source: Source) -> Path:
    """The local path of the weights, with any other file beside them; downloaded once."""
    if source.repo is None:
        return BUNDLED / source.weights
    path = prior_labs.fetch(source) if source.gate else _from_hub(source.repo, source)
    if source.sha256 and (found := sha256(path)) != source.sha256:
        raise CheckpointError(
            f"{path} is not the file that this name stands for: its SHA-256 is {found}, and not "
            f"{source.sha256}. If it is damaged, delete it. If the publisher has replaced it, "
            "you can load the new one by passing that path in place of the name."
        )
    return path


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_cached(source: Source) -> bool:
    """Whether `fetch` would succeed without a download. Asks no server."""
    from huggingface_hub import try_to_load_from_cache

    if source.gate:
        return prior_labs.cache_path(source).exists()
    repo = source.repo
    return repo is None or any(
        all(isinstance(try_to_load_from_cache(repo, f, revision=one), str) for f in source.files)
        for one in (source.revision, None)
    )


def _from_hub(repo: str, source: Source) -> Path:
    """A pinned commit may be gone, or absent from the cache of a machine that is offline."""
    try:
        return _download(repo, source, source.revision)
    except CheckpointError:
        if source.revision is None:
            raise
    path = _download(repo, source, None)
    if not source.sha256 and source.revision not in path.parts:
        warnings.warn(
            f"Revision {source.revision} of {repo} could not be downloaded, so this is {path}, "
            "which may differ from the file that the name stands for.",
            stacklevel=2,
        )
    return path


def _download(repo: str, source: Source, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    for file in source.files:
        try:
            path = Path(hf_hub_download(repo, file, revision=revision))
        except Exception as error:  # the client's own errors, its HTTP library's and the OS's
            # It reports a refusal or a dead connection as a cache miss, caused by the reason.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            reason = " ".join(str(cause or error).split())
            raise CheckpointError(
                f"Could not download {file} from the Hugging Face repository {repo}: {reason}\n"
                "If you have a copy, pass its local path in place of the name: "
                f'from_pretrained("/path/to/{source.weights}"), or --model on the command line.'
            ) from error
    return path
