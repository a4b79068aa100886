"""Reading a publisher's config so that no switch in it goes unnoticed."""

from collections.abc import Mapping
from typing import Any

from hooked_tabular.errors import CheckpointError, some

REQUIRED: Any = object()


class Fields:
    """Every field must be taken, fixed or ignored before `finish`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._left = dict(config)
        self._sections: list[Fields] = []

    def take(self, name: str, default: Any = REQUIRED) -> Any:
        if name not in self._left and default is REQUIRED:
            raise CheckpointError(f"its config has no {name!r}")
        return self._left.pop(name, default)

    def choose(self, name: str, *supported: Any) -> Any:
        """A switch that must have one of these values. The first is its default."""
        value = self.take(name, supported[0])
        if value not in supported:
            raise CheckpointError(
                f"its config has {name}={value!r}, and only {some(supported)} is implemented"
            )
        return value

    def fix(self, **values: Any) -> None:
        """Switches that have one implemented value."""
        for name, value in values.items():
            self.choose(name, value)

    def ignore(self, *names: str) -> None:
        """Fields that do not change what the network computes at inference."""
        for name in names:
            self.take(name, None)

    def section(self, name: str) -> "Fields":
        self._sections.append(Fields(self.take(name)))
        return self._sections[-1]

    def finish(self) -> None:
        if self._left:
            raise CheckpointError(f"its config has the unknown fields {some(self._left)}")
        for section in self._sections:
            section.finish()
