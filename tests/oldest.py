"""Prints the oldest version of each dependency that pyproject.toml allows, as requirements."""

import re
import tomllib
from pathlib import Path

KEPT = ("torch", "tabpfn")  # too large to install twice, and held to one release
NEEDED_THEN = ("pytz", "tzdata", "tenacity")  # by pandas 2 and plotly 5

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
floors = [re.split("[,;]", line)[0].split(">=") for line in project["dependencies"]]
print(*(f"{name}=={floor}" for name, floor in floors if name not in KEPT), *NEEDED_THEN, sep="\n")
