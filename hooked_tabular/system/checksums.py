"""Telling whether weights have changed. Version counters would miss an edit through `.data`."""

import hashlib
from itertools import chain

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


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data
