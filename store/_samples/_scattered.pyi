from ._records import Bytes, Indices

def read(descriptor: int, reads: Indices, data: Bytes, spans: Bytes, at: int, span: int, /) -> None:
    """Read records into `data`, except that `span` bytes from `at` in each go to its row of `spans`.

    `reads` has five numbers for each: its offset in the file, its start and length in `data`, its row, and a
    0 in which the bytes are counted.
    """
