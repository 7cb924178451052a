import runpy
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "scripts" / "examples"


def test_the_training_script_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "train_classifier.py"))
    assert float(capsys.readouterr().out.rpartition("accuracy: ")[2]) > 0.9
    assert list(tmp_path.glob("runs/bars/checkpoints/*.zarr"))


def test_the_segmentation_learns_from_masks_that_move_with_their_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "segmentation.py"))
    assert float(capsys.readouterr().out.rpartition("accuracy: ")[2]) > 0.96


def test_the_async_reader_gives_every_sample(capsys):
    # Its reader's class refers to it, so it would keep the asyncio loop running for later tests.
    runpy.run_path(str(EXAMPLES / "async_reader.py"))["loader"].close()
    assert "read 1024 samples" in capsys.readouterr().out


def test_the_gan_finds_the_cloud(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(EXAMPLES / "gan.py"))
    assert abs(script["x"] - 2) < 0.4 and abs(script["y"] + 1) < 0.4
