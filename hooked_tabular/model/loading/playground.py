"""The files of TFM-Playground, which trains nanoTabPFN. A regressor has two."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from hooked_tabular.core.config import Task
from hooked_tabular.errors import CheckpointError, some
from hooked_tabular.families.nanotabpfn import BUCKET_EDGES
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.model.loading import read


def completed(checkpoint: Checkpoint, file: Path, task: Task | None) -> Checkpoint:
    """A nanoTabPFN regressor with its bucket edges. Any other checkpoint is as it was."""
    if checkpoint.architecture != read.PLAYGROUND or task != "regression":
        return checkpoint
    named = file.with_name(f"{file.stem}_buckets.pth")
    found = [named] if named.exists() else sorted(file.parent.glob("*buckets.pth"))
    if len(found) != 1:
        raise CheckpointError(
            f"a nanoTabPFN regressor needs its bucket edges beside it, as {named.name} or as the "
            f"only *buckets.pth there. Found: {some(path.name for path in found)}"
        )
    try:
        edges = read.torch_content(found[0])
        if not (isinstance(edges, Tensor) and edges.ndim == 1 and (edges.diff() >= 0).all()):
            raise CheckpointError("it does not hold one tensor of rising edges")
    except CheckpointError as error:
        raise CheckpointError(f"{found[0].name}: {error}") from None
    return replace(checkpoint, tensors={**checkpoint.tensors, BUCKET_EDGES: edges})
