"""The files that we store. Each names its format and version, and is checked when it is opened."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hooked_tabular.errors import HookedTabularError, InputError
from hooked_tabular.system import checksums
from hooked_tabular.system.storage import replacing

ENVELOPE = ("format", "format_version", "checksum")
"""The fields that every file has, beside its own."""


class LazyTensors(Mapping[str, Tensor]):
    """A safetensors file that is mapped anew for each tensor, so that what has been copied out of
    it does not stay in memory. Copy a tensor to keep it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with safe_open(file, "pt") as stored:
            self._names = dict.fromkeys(stored.keys())
            self.header: dict[str, str] = stored.metadata() or {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        with safe_open(self._file, "pt") as stored:
            return stored.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Format:
    """A kind of file, as JSON or as safetensors. It is written whole or not at all.

    Both readers return the file's fields, `format_version` among them, in any version up to ours.
    """

    name: str
    version: int
    noun: str
    """What a message calls such a file, as in "a tuned lens"."""
    error: type[HookedTabularError] = InputError
    checked_since: int = 1
    """The first version that has a checksum."""

    def write_json(self, path: Path, fields: Mapping[str, Any], indent: int | None = None) -> None:
        text = json.dumps(self._sealed(fields, {}), indent=indent)
        with replacing(path) as unfinished:
            unfinished.write_text(text)

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise self._unreadable(path, error) from None
        return self._checked(path, fields if isinstance(fields, dict) else {}, {})

    def write_tensors(
        self, path: Path, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]
    ) -> None:
        """`fields` is anything that JSON can hold. Tensors may be views, on any device."""
        with replacing(path) as unfinished:
            self.fill(unfinished, tensors, fields)

    def fill(self, file: Path, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
        """`write_tensors`, for a caller who is inside `replacing`."""
        separate = _separate(tensors)
        sealed = self._sealed(fields, separate)
        header = {key: str(sealed.pop(key)) for key in ENVELOPE} | {"fields": json.dumps(sealed)}
        file.touch()
        mode = file.stat().st_mode
        try:
            save_file(separate, file, header)
        except SafetensorError as error:  # how it reports the system's refusal
            raise OSError(str(error).rpartition("I/O error: ")[2]) from None
        file.chmod(mode)  # safetensors makes a file that only its owner can read

    def read_tensors(self, path: Path) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
        try:
            tensors = LazyTensors(path)
            header: dict[str, Any] = dict(tensors.header)
            header |= json.loads(header.pop("fields", "{}"))
            return tensors, self._checked(path, header, tensors)
        except HookedTabularError:
            raise
        except (OSError, SafetensorError, ValueError) as error:
            raise self._unreadable(path, error) from None

    def _sealed(self, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        named = {"format": self.name, "format_version": self.version, **fields}
        as_read = json.loads(json.dumps(named))
        return as_read | {"checksum": checksums.of_content(as_read, tensors)}

    def _checked(
        self, path: Path, fields: dict[str, Any], tensors: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        version = str(fields.get("format_version"))
        if fields.get("format") != self.name or not version.isdecimal():
            raise self.error(f"{path} is not {self.noun}, or it is damaged.")
        if int(version) > self.version:
            raise self.error(
                f"{path} is {self.noun} in format version {version}, and this release reads up to "
                f"version {self.version}. Upgrade hooked_tabular."
            )
        fields["format_version"] = int(version)
        checksum = fields.pop("checksum", None)
        has_one = checksum is not None or int(version) >= self.checked_since
        if has_one and checksum != checksums.of_content(fields, tensors):
            raise self.error(f"{path} is damaged: its content does not match its checksum.")
        return fields

    def _unreadable(self, path: Path, error: Exception) -> HookedTabularError:
        if isinstance(error, OSError):
            return self.error(f"Cannot read {path}: {error.strerror or error}.")
        return self.error(f"Cannot read {path}: it is damaged, cut short or not {self.noun}.")


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Safetensors takes only contiguous tensors that share no memory."""
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return separate
