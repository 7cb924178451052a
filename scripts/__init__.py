"""What people run: the `headrace` command, example scripts and benchmarks.

These load no torch, so that `--help` and the viewers start at once:

    _main      the command, and how it reports mistakes
    _options   the options of `train`, `predict`, `inspect` and `convert`, and those that subcommands share
    _ranks     the command under `mpiexec`
    _terminal  printing users' text safely
    _monitor, _report and _viewing   the options and the work of `monitor` and `report`

The subcommands that read data:

    _reading   opening data, and reading it past bad samples
    _columns   which of a table's columns are ids, and which are categories
    _fields    choosing its inputs and its target
    _training, _predict, _inspect and _convert   one for each
    _tokenizing   `convert --tokenizer`, which reads _texts
    _new_store and _new_table   what they write

`examples` has short scripts to copy. `benchmarks` runs Headrace beside its peers, and is not installed.
"""

from ._main import main

__all__ = ["main"]
