import pytest
from PIL import Image

from headrace.stages import Loader, open_data


def test_a_glob_of_images_keeps_its_order_and_skips_an_empty_file(tmp_path, caplog):
    for name, shade in {"a/2.png": 20, "a/10.png": 100, "b/1.png": 10}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), shade).save(tmp_path / name)
    (tmp_path / "a/3.png").touch()
    batch = next(iter(Loader(open_data(tmp_path / "*/*.png"), 4, shuffle=False, skip_bad=1)))
    assert batch["samples"][:, 0, 0, 0].tolist() == [20, 100, 10]
    assert str(tmp_path / "a/3.png") in caplog.text
    assert len(open_data([tmp_path / "b/1.png"] * 2).read([0, 1])["samples"]) == 2


def test_a_folder_of_shards_is_advised_their_own_glob(tmp_path):
    (tmp_path / "shard-0.tar").touch()
    with pytest.raises(ValueError, match=r"\*\.tar"):
        open_data(tmp_path)
