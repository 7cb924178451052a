import argparse
import platform
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from . import _gpu, _two_ranks
from ._contest import contest
from ._results import Comparison
from ._workload import CORES, WORKLOADS, Source, module

_PACKAGES: tuple[str, ...] = ("numpy", "torch", "torchvision", "spdl", "grain", "nvidia-dali-cuda130")
_PACKAGES += ("tensorstore", "h5py", "datasets", "transformers", "litdata")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m headrace.scripts.benchmarks", description="Time Headrace and its peers in turns."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(WORKLOADS)} (default: all)")
    add("--data", default="/usr/share/datasets/fashion-mnist", metavar="DIR", help="default: %(default)s")
    add("--photos", metavar="DIR", help="a folder with JPEG files at any depth")
    add("--newer-python", default="", metavar="FILE", help="one that has insitubatch and annbatch")
    add("--uncached", action="store_true", help="for large data: keep files out of the page cache")
    add("--chart", type=Path, metavar="FILE.png", help="also draw the ratios")
    add("--cpu", action="store_true", help="for gpu: try its code on the CPU, at a tiny size")
    add("--rounds", type=int, default=20, metavar="N", help="turns for each contender (default: %(default)s)")
    add("--seconds", type=float, default=0.5, metavar="S", help="the length of a turn (default: %(default)s)")
    add("--samples", type=int, metavar="N", help="use only the first N, for a quick trial")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def _can_run(name: str, options: argparse.Namespace) -> bool:
    reason = _gpu.why_not(options.photos, on_cpu=options.cpu) if name == "gpu" else None
    if WORKLOADS[name].photos and not options.photos:
        reason = reason or "it needs --photos DIR, a folder of JPEG files"
    if WORKLOADS[name].fashion and not any(Path(options.data).glob("train-*")):
        reason = f"{options.data} has no Fashion-MNIST. Pass --data DIR, or apt install dataset-fashion-mnist"
    if WORKLOADS[name].newer_python and not Path(options.newer_python).is_file():
        reason = "its peers need Python 3.12. With that or micromamba installed, `make bench` sets them up"
    if reason:
        print(f"{name} is skipped: {reason}.")
    return reason is None


def _environment() -> str:
    try:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    except metadata.PackageNotFoundError as missing:
        sys.exit(f"{missing.name} is not installed. `make bench` builds an environment with the peers.")
    return f"{CORES} cores, {platform.machine()}, Python {platform.python_version()}, {versions}"


def _run(name: str, options: argparse.Namespace) -> Sequence[Comparison | str]:
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as scratch:
        source = Source(options.data, options.samples, photos=options.photos, scratch=scratch)
        source = replace(source, newer_python=options.newer_python, uncached=options.uncached)
        if name == "gpu":
            source = _gpu.choose_source(options.photos, options.samples, on_cpu=options.cpu)
        if WORKLOADS[name].two_ranks:
            return _two_ranks.contest(name, source, options.rounds, options.seconds)
        if hasattr(module(name), "WORKLOAD"):
            return [contest(name, source, options.rounds, options.seconds)]
        return list(module(name).measure(source, options.rounds, options.seconds))


def _main() -> None:
    options = _options()
    names = [name for name in dict.fromkeys(options.names or WORKLOADS) if _can_run(name, options)]
    if not names:
        sys.exit()
    print(f"{_environment()}\nMedians of {options.rounds} rounds. Above 1, Headrace wins.", flush=True)
    comparisons, failed = [], []
    for name in names:
        try:
            findings = _run(name, options)
        except (ChildProcessError, ValueError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
            continue
        print("", *findings, sep="\n\n", flush=True)
        comparisons += [finding for finding in findings if isinstance(finding, Comparison)]
    if options.chart and comparisons:
        from ._chart import draw

        draw(comparisons, options.chart)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    _main()
