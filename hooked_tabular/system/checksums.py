"""Telling whether weights or files have changed. Version counters miss an edit through `.data`."""

import hashlib
import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sha256(module: nn.Module) -> str:
    """The same on any device, and in any release."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def quick(module: nn.Module) -> bytes:
    """Many times faster, but only for comparing a module with itself on one device."""
    digest, sums = xxhash.xxh3_128(), []
    for weight in chain(module.parameters(), module.buffers()):
        weight = weight.detach()
        if weight.is_cpu:
            digest.update(
                _bytes(weight.mT if weight.ndim > 1 and weight.mT.is_contiguous() else weight)
            )
        else:  # only exact sums of the bits, along rows and columns, leave the accelerator
            bits = torch.atleast_2d(weight).view(INTEGERS[weight.element_size()])
            sums += [bits.sum(dim=axis).flatten() for axis in (-1, -2)]
    if sums:
        digest.update(_bytes(torch.cat(sums)))
    return digest.digest()


def of_content(fields: object, tensors: Mapping[str, Tensor]) -> str:
    """Of what JSON can hold, and of tensors with their names, shapes and dtypes."""
    digest = xxhash.xxh3_128(json.dumps(fields, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, tensor.shape, str(tensor.dtype)]).encode())
        digest.update(_bytes(tensor))
    return digest.hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def of_source() -> str:
    """SHA-256 of the package's Python files as they are now."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("[!.]*.py"), key=Path.as_posix):
        digest.update(path.relative_to(root).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    # A tensor of one value or none counts as contiguous with any stride, which `view` refuses.
    flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


SOURCE_AT_IMPORT = of_source()
"""Files may be edited or upgraded later, while this process goes on running the old ones."""
