"""What people run: the `headrace` command, example scripts and benchmarks.

- `_main`: the command line, and how mistakes are reported
- `_ranks`: the command under `mpiexec`
- `_train`: the options of `headrace train`. Each subcommand has such a file, which loads no torch.
- `_training`: the work of `headrace train`
- `_inspect` and `_inspecting`: the options and the work of `headrace inspect`
- `_convert` and `_converting`: likewise for `headrace convert`
- `_monitor`, `_report` and `_viewing`: the options and the work of `headrace monitor` and `headrace report`
- `_options`: the options that subcommands share
- `_reading` and `_fields`: their way of opening and reading data, and of choosing its inputs and target
- `_terminal`: printing users' text safely
- `examples`: short scripts to copy
- `benchmarks`: Headrace beside its peers
"""

from ._main import main

__all__ = ["main"]
