"""Choosing where a model runs."""

import platform
import re
from pathlib import Path

import torch
from torch import Tensor

from hooked_tabular.errors import InputError

Device = torch.device | str | None


def choose_device(device: Device) -> torch.device:
    """The given device if it works; by default CUDA where there is one, else the CPU."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:  # as torch's backends raise them
        raise InputError(f"The device {device!r} cannot be used: {error}") from None


def in_float64(x: Tensor) -> Tensor:
    """On the CPU, since not every device has float64. Gradients pass back."""
    return x.double() if x.is_meta else x.cpu().double()


def cpu_name() -> str:
    linux = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", linux.read_text()) if linux.exists() else None
    return found[1] if found else platform.processor()
