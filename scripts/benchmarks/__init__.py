"""Headrace beside its peers: `python -m headrace.scripts.benchmarks [NAME ...]`.

- `_workload`: what a workload is, and the list of them
- `_loading`, `_training`, `_gpu`: one workload each
- `_fashion`: Fashion-MNIST, and the ways of loading it that the first two share
- `_process`: one contender in a process of its own
- `_contest`: tuning, turns, checks and the table
"""
