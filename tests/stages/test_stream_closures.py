"""Python 3.14 reads a closure's variables with other instructions than earlier ones do."""

from support.ranks import reports

SCRIPT = """
from functools import partial
from headrace.stages import Loader
from support.streams import Divided, numbers

def dataset(rank):
    class ByClosure(Divided):
        def chosen(self):
            return self.values[rank() :: 2]

    return ByClosure(list(range(8)))

loader = Loader(dataset(partial(getattr, world(), "rank")), 4)
report([number for batch in loader for number in numbers(batch)])
"""


def test_a_stream_that_has_its_rank_from_a_closure_is_not_divided_again(tmp_path):
    first, second = reports(2, SCRIPT, tmp_path)
    assert sorted(first + second) == list(range(8))
