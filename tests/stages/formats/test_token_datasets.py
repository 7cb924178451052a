import os
import pickle

import pytest

from headrace.stages import tokens
from support.tokens import assert_packs, documents

datasets = pytest.importorskip("datasets")


@pytest.fixture
def saved(tmp_path):
    datasets.Dataset.from_dict({"input_ids": documents(2500)}).save_to_disk(tmp_path / "saved", num_shards=2)
    return datasets.load_from_disk(tmp_path / "saved")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.select(range(700, 1900)),
        lambda data: data.shuffle(seed=0).with_format("torch"),
        lambda data: data.filter(lambda row: len(row["input_ids"]) % 2 == 0),
        lambda data: data.train_test_split(0.2, seed=0)["test"],
        lambda data: datasets.concatenate_datasets([data.select([5, 5, 1]), data]),
        lambda data: datasets.Dataset.from_dict(data[:100]),
    ],
)
def test_a_dataset_gives_its_own_rows_in_its_own_order(saved, change):
    dataset = change(saved)
    reader = tokens(dataset, 24)
    for each in (reader, pickle.loads(pickle.dumps(reader))):
        assert_packs(each, dataset.to_dict()["input_ids"], 24)


def test_a_saved_folder_is_read_without_what_map_cached_there(saved, tmp_path):
    saved.map(lambda row: {"input_ids": [1]})
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    assert_packs(tokens(tmp_path / "saved", 24), documents(2500), 24)


def test_a_transform_and_a_rewritten_file_are_errors(saved):
    with pytest.raises(ValueError, match="has a transform"):
        tokens(saved.with_transform(dict), 24)
    reader = tokens(saved, 24)
    os.truncate(saved.cache_files[0]["filename"], 0)
    with pytest.raises(Exception, match=r"data-00000.* changed"):
        reader.read([0])
