"""Tables: CSV, TSV and Parquet. pyarrow is imported only when one is opened.

_formats         telling these files, and their options
_reader          what both kinds share: labels, and the place of a missing value
_csv             from a text file to a reader
_rows            from bytes to rows of cells, with the delimiter found
_header          which rows above the data are titles, and which is the header
_footer          totals and notes below the data
_subtotals       sums between the rows
_lone_column     one column that looks like several, and the reverse
_spelling        how numbers and missing values are written
_cells           from a column of cells to numbers, booleans or text
_parquet         from a file or a folder of parts to a reader
_row_groups      Parquet's row groups, read and cached
_parquet_column  from Arrow's types to arrays and lists
"""

from ._open import is_csv, is_parquet, open_csv, open_parquet

__all__ = ["is_csv", "is_parquet", "open_csv", "open_parquet"]
