"""A self-contained HTML page, which a notebook displays and which can be saved."""

from dataclasses import dataclass
from pathlib import Path

from hooked_tabular.system.storage import check_own, replacing


@dataclass(frozen=True, repr=False)
class Page:
    """A self-contained page. A notebook displays it, and `save` writes it."""

    html: str
    """The whole page, as text."""
    mark: str
    """How every page of its kind begins."""

    def save(self, path: str | Path) -> Path:
        """It replaces an earlier page of this kind, and no other file."""
        path = Path(path).expanduser()
        check_own(path, self.mark.encode(), "a page of this kind")
        with replacing(path) as unfinished:
            unfinished.write_bytes(self.html.encode())
        return path

    def __repr__(self) -> str:
        size = f"{len(self.html) / 1e6:.1f} MB"
        return f"{type(self).__name__}({size}; save it to view it in a browser)"

    def _repr_html_(self) -> str:
        # Only these two characters matter in an attribute, and more escapes would swell the page.
        page = self.html.replace("&", "&amp;").replace('"', "&quot;")
        style = "width: 100%; height: 1000px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
