"""Sub-grids on real ranks are tested in test_ranks.py."""

import pytest

from headrace.trainer._layouts._subgrids._spread import block


@pytest.mark.parametrize(
    ("size", "expected"),
    [(6, [[0, 1], [2, 3], [4, 5]]), (4, [[0], [1], [2, 3]]), (2, [[0], [0], [1]]), (1, [[0], [0], [0]])],
)
def test_the_ranks_of_three_branches(size, expected):
    assert [list(block(branch, 3, size)) for branch in range(3)] == expected
