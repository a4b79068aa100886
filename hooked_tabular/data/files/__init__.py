"""Reading delimited text, ARFF, Parquet and workbooks as people save and publish them.

What could be read in two ways is refused, with its line and the option that settles it.
"""

from hooked_tabular.data.files.reading import ASSUMED_ENCODING, READ_AS, SUFFIXES, read, stem
from hooked_tabular.data.options import ReadOptions

__all__ = ["ASSUMED_ENCODING", "READ_AS", "SUFFIXES", "ReadOptions", "read", "stem"]
