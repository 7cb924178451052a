"""Forms that the Zarr v3 specification allows or forbids, read from a folder and from a zip file."""

import json
import shutil

import numpy as np
import pytest
import tensorstore
import torch
import zarr

from headrace.stages import Loader, open_data
from headrace.trainer import Model, Trainer
from support.format_1 import STORED

VALUES = np.arange(1, 41, dtype="float32").reshape(10, 4)
LITTLE, BIG = ({"name": "bytes", "configuration": {"endian": endian}} for endian in ("little", "big"))
CHECKSUM = {"name": "crc32c"}


def transpose(*order):
    return {"name": "transpose", "configuration": {"order": list(order)}}


def sharded(shape=(2, 2), codecs=(LITTLE,), index=(LITTLE, CHECKSUM), **more):
    settings = {"chunk_shape": list(shape), "codecs": list(codecs), "index_codecs": list(index), **more}
    return {"name": "sharding_indexed", "configuration": settings}


def write(folder, rows=slice(None), **metadata):
    grid = {"name": "regular", "configuration": {"chunk_shape": [4, 4]}}
    metadata = {"shape": [10, 4], "data_type": "float32", "chunk_grid": grid, **metadata}
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/", "metadata": metadata}
    tensorstore.open(spec, create=True).result()[rows] = VALUES[rows]
    return folder


def edit(node, **members):
    (node / "zarr.json").write_text(json.dumps(json.loads((node / "zarr.json").read_text()) | members))


@pytest.fixture(params=["folder", "zip"])
def read(request):
    def read_all(folder, **options):
        path = folder if request.param == "folder" else shutil.make_archive(folder, "zip", folder)
        reader = open_data(path, **options)
        return reader.read(range(len(reader)))

    return read_all


@pytest.fixture
def group(tmp_path):
    write(tmp_path / "store/x")
    (tmp_path / "store/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    return tmp_path / "store"


SHARDS = {
    "an index at the start": [sharded(index_location="start")],
    "an index with no checksum": [sharded(index=[LITTLE])],
    "a big-endian index": [sharded(index=[BIG, CHECKSUM])],
    "a transposed index": [sharded(index=[transpose(2, 1, 0), LITTLE, CHECKSUM])],
    "a transposed shard": [transpose(1, 0), sharded()],
    "shards in shards": [sharded((4, 2), [sharded((2, 2))])],
}
FORMS = {name: {"codecs": codecs} for name, codecs in SHARDS.items()} | {
    "big-endian and transposed": {"codecs": [transpose(1, 0), BIG, CHECKSUM]},
    "keys with dots": {"chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}}},
    "the keys of version 2": {"chunk_key_encoding": {"name": "v2"}},
    "an unnamed dimension": {"dimension_names": [None, "x"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_values(form, read, tmp_path):
    assert np.array_equal(read(write(tmp_path / "a", **FORMS[form]), strict=True)["samples"], VALUES)


@pytest.mark.parametrize("form", SHARDS)
def test_a_gap_in_any_kind_of_shard_is_the_fill_value_or_an_error(form, read, tmp_path):
    folder = write(tmp_path / "a", slice(2, None), codecs=SHARDS[form], fill_value="0x3fc00000")
    assert read(folder)["samples"][:3, 0].tolist() == [1.5, 1.5, 9]
    with pytest.raises(ValueError, match="strict=False"):
        read(folder, strict=True)


def test_names_in_short_are_those_of_extensions_with_no_settings(read, tmp_path):
    folder = write(tmp_path / "a", codecs=[sharded()])
    edit(folder, chunk_key_encoding="default", codecs=[sharded(index=[LITTLE, "crc32c"])])
    assert np.array_equal(read(folder, strict=True)["samples"], VALUES)


@pytest.mark.parametrize("node", [".", "x"])
def test_an_optional_extension_is_passed_over(node, group, read):
    edit(group / node, colour={"name": "colour", "must_understand": False})
    assert np.array_equal(read(group)["x"], VALUES)


@pytest.mark.parametrize(
    ("node", "members"),
    [
        *((node, {"offset": {"name": "offset"}}) for node in (".", "x")),
        *((node, {"zarr_format": 4}) for node in (".", "x")),
        *((node, {"node_type": "table"}) for node in (".", "x")),
        ("x", {"storage_transformers": [{"name": "rename"}]}),
        ("x", {"codecs": [LITTLE, {"name": "rot13"}]}),
    ],
)
def test_what_must_be_understood_is_refused(node, members, group, read):
    edit(group / node, **members)
    with pytest.raises(ValueError, match="not supported"):
        read(group)


def test_a_reserved_name_is_read_since_xarray_writes_one(group, read):
    write(group / "__xarray_dataarray_variable__")
    assert list(read(group)) == ["__xarray_dataarray_variable__", "x"]


def in_both_libraries(array):
    other = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{array}/"}).result()
    return zarr.open_array(array, mode="r")[:].tolist(), other.read().result().tolist()


def test_other_libraries_read_a_converted_store():
    assert in_both_libraries(STORED / "columns.zarr/mass") == ([450, 36000, 470],) * 2
    assert zarr.open_group(STORED / "columns.zarr", mode="r")["note"][:].tolist() == ["a", "é", "ccc"]


def test_other_libraries_read_predictions_of_each_kind(tmp_path):
    types = {name: getattr(torch, name) for name in ("bool", "uint8", "int64", "float16", "complex64")}

    def step(module, batch):
        return {name: batch["samples"].to(dtype) for name, dtype in types.items()}

    trainer = Trainer({"predict": Loader(VALUES, 4, shuffle=False)}, device="cpu", progress=False)
    trainer.predict(Model(torch.nn.Identity(), step), tmp_path / "out", step=step)
    for name in types:
        assert in_both_libraries(tmp_path / "out" / name) == (VALUES.astype(name).tolist(),) * 2
