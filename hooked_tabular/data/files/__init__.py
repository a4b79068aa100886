"""Reading CSV, TSV, Parquet and xlsx files as people save them.

What could be read in two ways is refused, with its line and the option that settles it.
"""

from hooked_tabular.data.files.options import ReadOptions
from hooked_tabular.data.files.reading import READ_AS, SUFFIXES, read

__all__ = ["READ_AS", "SUFFIXES", "ReadOptions", "read"]
