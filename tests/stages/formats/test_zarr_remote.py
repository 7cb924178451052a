"""Every server here is started by the test, on loopback."""

import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import numpy as np
import pytest
import zarr
from moto.server import ThreadedMotoServer
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader

from headrace.stages import Loader, open_data
from headrace.store import DataStore

VALUES = np.arange(1, 121, dtype=np.int32).reshape(40, 3)
NAMES = [f"é{row}" for row in range(40)]
ROWS = [39, 0, 12, 1, 39]
QUICK = {"max_retries": 3, "initial_delay": "1ms", "max_delay": "2ms"}


@pytest.fixture(autouse=True, scope="module")
def nothing_leaves_the_machine(tmp_path_factory):
    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_CONFIG_FILE", absent)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", absent)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("AWS_PROFILE", raising=False)
        yield


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "sky.zarr")


def write(path, version=3):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("north/images", data=VALUES, chunks=(5, 3), shards=(20, 3) if version == 3 else None)
    group.create_array("names", shape=(40,), dtype=str, chunks=(10,), shards=(40,) if version == 3 else None)[
        :
    ] = NAMES
    return path


def check(reader):
    columns = reader.read(ROWS)
    assert list(columns) == ["names", "north/images"]
    assert columns["names"] == [NAMES[row] for row in ROWS]
    assert_array_equal(columns["north/images"], VALUES[ROWS], strict=True)


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        file = self.server.root / self.path.partition("?")[0].lstrip("/")
        if self.server.failures and "/c/" in self.path:
            return self.answer(self.server.failures.pop())
        if not file.is_file():
            return self.answer(404)
        data = file.read_bytes()
        if "Range" not in self.headers or not self.server.ranges:
            return self.answer(200, data)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        start, stop, _ = part.indices(len(data))
        return self.answer(206, data[part], f"bytes {start}-{stop - 1}/{len(data)}")

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", part=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        if part:
            self.send_header("Content-Range", part)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.root, server.failures, server.ranges = tmp_path, [], True
        server.url = f"http://127.0.0.1:{server.server_port}/sky.zarr"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_web_server_needs_names_or_consolidated_metadata(tmp_path, web, version):
    path = write(tmp_path / "sky.zarr", version)
    with pytest.raises(ValueError, match=r"cannot be listed.*fields="):
        open_data(web.url)
    with pytest.raises(ValueError, match="no array named 'south'"):
        open_data(web.url, fields={"samples": "south"})
    check(open_data(web.url, fields={"names": "names", "north/images": "north/images"}))
    zarr.consolidate_metadata(path)
    check(open_data(f"{web.url}/?token=1"))


def test_a_busy_server_is_asked_again_and_a_failing_one_is_never_taken_for_fill_values(store, web):
    reader = open_data(f"{web.url}/north/images", storage_options={"http_request_retries": QUICK})
    web.failures += [503, 429]
    assert reader[7]["samples"].tolist() == VALUES[7].tolist()
    assert not web.failures
    for failures in ([503] * 20, [403]):
        web.failures[:] = failures
        with pytest.raises(OSError, match=r"north/images' could not be fetched"):
            reader[7]


@pytest.mark.parametrize("name", ["names", "north/images"])
def test_shards_on_a_server_that_ignores_ranges_are_not_misread(store, web, name):
    web.ranges = False
    with pytest.raises(OSError, match="byte range"):
        open_data(f"{web.url}/{name}")[12]


def test_mistakes_are_named_without_the_urls_secrets(store, web):
    secret = web.url.replace("//", "//me:hunter2@")
    with pytest.raises(FileNotFoundError, match=r"no Zarr store at .*sky\.zarr/absent'") as caught:
        open_data(f"{secret}/absent?token=hunter2")
    assert "hunter2" not in str(caught.value)
    web.failures.append(403)
    with pytest.raises(OSError, match="could not be fetched") as caught:
        open_data(f"{secret}/north/images?token=hunter2")[0]
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ValueError, match=r"storage_options \['anon'\]"):
        open_data(web.url, storage_options={"anon": True})
    with pytest.raises(ValueError, match="a kind that cannot be read"):
        open_data(web.url.replace("http", "ftp"))


@pytest.fixture(scope="module")
def s3(nothing_leaves_the_machine):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="testing", aws_secret_access_key="testing"
    )
    client.create_bucket(Bucket="data")
    yield (
        client,
        {"endpoint": endpoint, "aws_region": "us-east-1", "aws_credentials": {"type": "environment"}},
    )
    client.close()
    server.stop()


def test_a_cache_notices_a_chunk_that_is_overwritten_on_s3(tmp_path, s3):
    client, options = s3
    array, kept = zarr.create_array(path := tmp_path / "a.zarr", data=VALUES, chunks=(20, 3)), []
    for value in 7, 7, 8:
        array[39] = value
        for key in "zarr.json", "c/0/0", "c/1/0":
            client.put_object(Bucket="data", Key=f"cached/{key}", Body=(path / key).read_bytes())
        reader, store = open_data("s3://data/cached", storage_options=options), DataStore(cache=tmp_path)
        with Loader(reader, 40, shuffle=False, store=store) as loader:
            assert_array_equal(next(iter(loader))["samples"], array[:])
        kept.append(len(list(tmp_path.glob("*/*.samples"))))
    assert kept == [1, 1, 2]


def test_s3(store, s3, caplog):
    client, options = s3
    for file in store.rglob("*"):
        if file.is_file():
            client.put_object(Bucket="data", Key=f"a b/{file.relative_to(store)}", Body=file.read_bytes())
    reader = open_data("s3://data/a b", storage_options=options)
    check(reader)
    check(pickle.loads(pickle.dumps(reader)))
    (batch,) = Loader(reader, 40)
    assert_array_equal(batch["north/images"], VALUES[batch.indices])

    client.delete_object(Bucket="data", Key="a b/north/images/c/1/0")
    with pytest.raises(OSError, match=r"c/1/0', a part of 's3://data/a b/north/images', was removed"):
        reader[39]
    assert open_data("s3://data/a b", storage_options=options)[39]["north/images"].tolist() == [0, 0, 0]
    assert "1 of the 2 shards of 's3://data/a b/north/images' were never written" in caplog.text
    with pytest.raises(ValueError, match=r"s3://data/a b/north/images' is missing"):
        open_data("s3://data/a b/", storage_options=options, strict=True)[39]
    with pytest.raises(FileNotFoundError, match="no Zarr store at 's3://data/absent'"):
        open_data("s3://data/absent", storage_options=options)


class Rows:
    def __init__(self, reader):
        self.reader = reader

    def __len__(self):
        return len(VALUES)

    def __getitem__(self, index):
        return (open_data(self.reader) if isinstance(self.reader, str) else self.reader)[index]["samples"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("opened_in_worker", [False, True])
def test_a_forked_child_cannot_fetch_so_a_loader_reads_on_its_own_thread(store, web, opened_in_worker):
    reader = open_data(url := f"{web.url}/north/images")
    rows = Rows(url if opened_in_worker else reader)
    for options in {}, {"processes": 1, "skip_bad": 40}:
        with Loader(rows, 20, shuffle=False, **options) as loader:
            assert_array_equal(np.concatenate([batch["samples"] for batch in loader]), VALUES)
    with pytest.raises(RuntimeError, match=r"after a fork.*spawn"):
        list(DataLoader(rows, 20, num_workers=1, timeout=60, multiprocessing_context="fork"))


def test_a_store_that_goes_from_its_server_gives_no_fill_values(store, web):
    reader = open_data(f"{web.url}/north/images")
    zarr.create_array(store / "north/images", shape=(40, 3), dtype="i2", overwrite=True)
    with pytest.raises(OSError, match="images' changed after it was opened"):
        reader[0]
    shutil.rmtree(store)
    with pytest.raises(OSError, match="images' was removed after it was opened"):
        reader[0]


@pytest.mark.parametrize(("version", "fill"), [(3, np.nan), (3, 7), (2, None)])
@pytest.mark.parametrize("first_row", [0, 10])
def test_chunks_that_go_before_their_metadata_are_told_from_unwritten_ones(
    tmp_path, web, caplog, version, fill, first_row
):
    path, expected = tmp_path / "sky.zarr", np.full((40, 3), fill or 0, "f4")
    array = zarr.create_array(
        path, shape=(40, 3), chunks=(5, 2), dtype="f4", fill_value=fill, zarr_format=version
    )
    array[first_row:30] = expected[first_row:30] = VALUES[first_row:30] + 100
    reader, unread = open_data(web.url), open_data(web.url)
    for _ in range(2):
        assert_array_equal(reader.read([39, 12, 0])["samples"], expected[[39, 12, 0]])
    (message,) = caplog.messages
    assert message.startswith("Some of the 16 chunks of")

    chunks = sorted(file for file in path.rglob("[0-9]*") if file.is_file())
    for file in chunks[:-1]:
        file.unlink()
    for each in [reader] if first_row else [reader, unread]:
        with pytest.raises(OSError, match=r"sky\.zarr', was removed after it was opened"):
            each[27]
