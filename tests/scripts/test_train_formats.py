import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from headrace.scripts import main
from headrace.scripts._training import find_recipe
from headrace.stages import open_data
from support.command import experiment, held_out, records, refused, train
from support.stripes import write_stripes


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("colour", ["red", "white"])
def test_wine_quality_is_learned(colour, shared):
    shutil.copy(shared / f"formats/csv/winequality-{colour}.csv", "wine.csv")
    last = train("wine.csv --responses quality --epochs 5")
    quality = np.loadtxt("wine.csv", delimiter=";", skiprows=1)[:, -1]
    best_constant = quality[held_out(len(quality))].var()
    assert last["validation"]["mse"] < 0.8 * best_constant
    assert experiment()["samples"]["shape"] == [11]


def test_a_compressed_shard_is_learned_at_its_own_size(shared):
    shutil.copy(shared / "formats/tar/sample.tgz", ".")
    last = train("sample.tgz --epochs 6")
    assert last["train"]["loss"] < 0.2 * records()[0]["loss"]
    assert experiment()["samples"]["shape"] == [3, 28, 28]


def test_an_image_folder_is_learned_and_a_test_folder_may_lack_a_class():
    write_stripes("photos", 40, (70, 90))
    write_stripes("test", 10, (60, 100), classes=["down"], seed=1)
    last = train("photos --test test --model lenet --batch-size 16 --validation 0")
    assert (last["test"]["samples"], experiment()["samples"]["shape"]) == (10, [3, 32, 32])
    assert min(last["train"]["accuracy"], last["test"]["accuracy"]) >= 0.9


def test_an_hdf5_file_is_learned():
    x = np.random.default_rng(0).normal(size=(400, 2, 3))
    with h5py.File("runs.h5", "w") as file:
        file.create_dataset("in/x", data=x.astype(">f4"), chunks=(50, 2, 3), compression="gzip")
        file["kind"] = np.where(x[:, 0, 0] > x[:, 1, 2], b"up", b"down")
    assert train("runs.h5 --labels kind --epochs 5")["validation"]["accuracy"] >= 0.85
    assert experiment()["labels"]["classes"] == ["down", "up"]


def test_a_table_with_text_and_gaps_is_learned(shared, capsys):
    shutil.copy(shared / "formats/csv/penguins.csv", ".")
    assert train("penguins.csv --labels species --epochs 4")["validation"]["accuracy"] >= 0.9
    assert "Categories ('Biscoe', 'Dream', 'Torgersen'): 'island'" in capsys.readouterr().out


def test_an_unusable_value_is_found_in_its_own_column_and_in_test_data(capsys):
    rows = [f"{n},{n % 3},{n % 5},{n % 2}\n" for n in range(20)]
    Path("good.csv").write_text("".join(["a,b,c,y\n", *rows]))
    for last, column in [("1,1,inf,1", "'c'"), ("1,1,1,", "'y'")]:
        Path("gap.csv").write_text("".join(["a,b,c,y\n", *rows, last]))
        for command in ("gap.csv --responses y", "good.csv --responses y --test gap.csv"):
            place = f"sample 20 of {column} in gap.csv (row 21 of the data, counted from 1)"
            assert place in refused(command, capsys)


def test_a_formats_options_reach_the_data_and_the_test_data():
    Path("a.csv").write_text("x;y\n" + "".join(f"{n},250;{n % 2}\n" for n in range(1, 4)))
    options = (
        "a.csv --test a.csv --labels y --validation 0 --epochs 1 --option header=true --option decimal=,"
    )
    assert train(options)["test"]["samples"] == 3
    assert experiment()["samples"]["mean"] == 2.25


def test_bad_images_stop_the_run_unless_they_may_be_skipped(capsys):
    paths = write_stripes("photos", 50, (12, 12))
    for path in (paths[0], paths[1]):
        path.write_bytes(path.read_bytes()[:-50])
    options = "photos --validation 0 --epochs 1"
    message = refused(options, capsys)
    assert str(paths[0]) in message
    assert "--skip-bad N" in message
    assert "--skip-bad" in refused(f"{options} --skip-bad 1", capsys)
    assert train(f"{options} --skip-bad 2")["train"]["samples"] == 98


def test_resnet18_trains_on_small_images_with_a_last_batch_of_one():
    images = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)
    np.savez("data.npz", samples=images, labels=np.arange(5) % 2)
    last = train("data.npz --model resnet18 --epochs 1 --batch-size 4 --validation 0 --test data.npz")
    assert (last["train"]["samples"], experiment()["samples"]["shape"]) == (5, [3, 6, 8])
    np.testing.assert_allclose(experiment()["samples"]["mean"], images.mean((0, 1, 2)), atol=0.2)


@pytest.mark.parametrize(
    ("side", "classes", "parameters", "last_side"), [(224, 1000, 11_689_512, 7), (32, 10, 11_173_962, 4)]
)
def test_resnet18_has_the_usual_sizes(side, classes, parameters, last_side):
    with torch.device("meta"):
        network = find_recipe("resnet18").build((3, side, side), classes)
        assert network[:-3](torch.empty(2, 3, side, side)).shape == (2, 512, last_side, last_side)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


def test_a_fault_in_an_unused_column_neither_stops_a_run_nor_loses_the_labels(capsys):
    rows = "".join(f"{n},{n % 7},{'PC 17' if n == 3 else n},{n % 2}\n" for n in range(20))
    Path("a.csv").write_text(f"a,b,ticket,labels\n{rows}")
    assert all(part in refused("a.csv", capsys) for part in ("'PC 17'", "name the inputs with --samples"))
    assert train("a.csv --samples a,b --epochs 1")["train"]["samples"] == 18
    assert main(["convert", "a.csv", "a.zarr", "--samples", "a,b"]) == 0
    assert open_data("a.zarr").read([2, 3])["labels"].tolist() == [0, 1]


def test_a_column_with_a_comma_in_its_name_can_be_the_input():
    Path("a.csv").write_text('"mass,kg",labels\n' + "".join(f"{n},{n % 2}\n" for n in range(20)))
    assert train("a.csv --samples mass,kg --epochs 1")["train"]["samples"] == 18
