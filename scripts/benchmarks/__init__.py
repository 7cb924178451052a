"""Headrace beside its peers: `python -m headrace.scripts.benchmarks [NAME ...]`.

_workload   what a workload is, and the list of them; each has a file of its name
_fashion    Fashion-MNIST and the ways of loading it; _chunks, _photos and _unchanged are shared likewise
_contest    tuning, turns and checks, with each contender in a _process of its own, whose _usage is read
_turns      turns between loaders in one process; _two_ranks between contenders in one MPI job
_large      data of ten times the store's memory; _jobs runs contenders on it, _mixing compares their shuffles
_with_NAME  such contenders, by the library that they import
_measuring  the cost of the statistics
_results    the tables; _chart draws them
"""
