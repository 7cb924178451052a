import subprocess

from support import warm

SCRIPT = """
import multiprocessing
from headrace.stages import Loader
from headrace.store import DataStore
from support.processes import children
from support.training import make_model, make_trainer, points

loader = Loader(points(8), 4, store=DataStore("preload"))
make_trainer(train=loader, progress=True).train(make_model(), epochs=1)
assert not children()
multiprocessing.set_start_method("spawn")
"""


def test_showing_progress_starts_no_process_and_leaves_the_start_method_open():
    subprocess.run([*warm.python(), "-c", SCRIPT], env=warm.environment(), check=True)
