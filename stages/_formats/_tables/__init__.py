"""Tables: CSV, TSV, image lists and Parquet. pyarrow is imported only when one is opened.

_open            telling these files, and their options
_reader          what both kinds share: labels, and the place of a missing value
_csv             from a text file to a reader, by way of the next four
_text            from bytes to columns of cells
_layout          the delimiter, the titles and the header
_totals          totals, subtotals and notes
_cells           from a column of cells to numbers, booleans or text
_parquet         from a file or a folder of parts to a reader
_row_groups      Parquet's row groups, read and cached
_parquet_column  from Arrow's types to arrays and lists
_image_paths     from a column of paths to images
_several_images  a cell that holds a list of images
_image_list      the columns of an image list that are `samples` and `labels`
_list_lines      telling such a list, and where the path is in its lines
"""

from ._list_lines import is_image_list, lists_images
from ._open import is_csv, is_parquet, open_annotations, open_csv, open_parquet, parquet_parts

__all__ = [
    "is_csv",
    "is_image_list",
    "is_parquet",
    "lists_images",
    "open_annotations",
    "open_csv",
    "open_parquet",
    "parquet_parts",
]
