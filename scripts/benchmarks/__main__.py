import argparse
import platform
import sys
from importlib import metadata

from . import _gpu, _tuning, _two_ranks, _verdict
from ._contest import contest
from ._workload import CORES, NAMES, Source

ALL = (*NAMES, *_two_ranks.NAMES, "verdict", "tuning", "processes", "gpu")

parser = argparse.ArgumentParser(
    prog="python -m headrace.scripts.benchmarks", description="Time Headrace and its peers in turns."
)
add = parser.add_argument
add("names", nargs="*", metavar="NAME", help=f"{', '.join(ALL)} (default: all)")
add("--data", default="/usr/share/datasets/fashion-mnist", metavar="DIR", help="default: %(default)s")
add("--photos", metavar="DIR", help="for gpu and tuning: a folder with JPEG files at any depth")
add("--cpu", action="store_true", help="for gpu: try its code on the CPU, at a tiny size")
add("--rounds", type=int, default=40, metavar="N", help="turns for each contender (default: %(default)s)")
add("--seconds", type=float, default=0.5, metavar="S", help="the length of a turn (default: %(default)s)")
add("--samples", type=int, metavar="N", help="use only the first N, for a quick trial")
options = parser.parse_args()
if unknown := [name for name in options.names if name not in ALL]:
    parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(ALL)}")
if options.rounds < 1:
    parser.error("--rounds must be 1 or more")
names = list(dict.fromkeys(options.names or ALL))
if "gpu" in names and (reason := _gpu.why_not(options.photos, on_cpu=options.cpu)):
    print(f"gpu is skipped: {reason}.")
    names.remove("gpu")
if not names:
    sys.exit()

try:
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "torchvision", "spdl")]
except metadata.PackageNotFoundError as missing:
    sys.exit(f"{missing.name} is not installed. `make bench` builds an environment with the peers.")
print(f"{CORES} cores, {platform.machine()}, Python {platform.python_version()}, {', '.join(versions)}")
print(f"Medians of {options.rounds} rounds.", flush=True)
try:
    for name in names:
        run = _two_ranks.contest if name in _two_ranks.NAMES else contest
        source = Source(options.data, options.samples)
        if name == "gpu":
            source = _gpu.choose_source(options.photos, options.samples, on_cpu=options.cpu)
        if name == "tuning":
            result = _tuning.measure(source, options.photos)
        elif name == "verdict":
            result = _verdict.measure(source)
        else:
            result = run(name, source, options.rounds, options.seconds)
        print(f"\n{result}", flush=True)
except (ChildProcessError, ValueError) as error:
    sys.exit(str(error))
