import numpy as np
import pytest

from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.stages._data._parcel import Parcel
from headrace.stages.transforms._chain import Chain


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, [[1, 1, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 0]]), (1, [[1] * 5, [1] * 5, [1] * 3])],
)
def test_labels_follow_the_place_in_the_batch(value, expected):
    loader = Loader([(np.zeros(2), 7)] * 13, 5, transforms=[T.GANLabels(value)])
    assert [labels.tolist() for _, labels in loader] == expected


def test_a_rank_labels_its_share_of_the_global_batch():
    # The second of two ranks, in batches of 8 and 4.
    positions = np.arange(1, 12, 2)
    parcel = Parcel(0, 0, [0, 4, 6], [8, 4], [False] * 2, positions, positions, {}, batch_size=8)
    batches = Chain([T.GANLabels(0, field="real")], 0)(parcel)
    assert [batch.columns["real"].tolist() for batch in batches] == [[1, 1, 0, 0], [1, 0]]


def test_other_values_are_refused():
    with pytest.raises(ValueError, match=r"^value=0\.9"):
        T.GANLabels(0.9)
