import pytest

from headrace.scripts import main
from support.ranks import launch, run
from support.training import read_log


def test_the_command_on_two_ranks(tmp_path, engine):
    program = """
    from headrace.scripts import main

    assert main(["train", "--epochs", "1"]) == 0
    sys.exit(main(["train", "--run-dir", "runs/digits-mlp-1", "--seed", "1"]))
    """
    done = run(2, program, tmp_path, engine=engine)
    assert done.returncode == 1, done.stderr
    assert [done.stdout.count(text) for text in ("Run folder", "Final validation")] == [1, 1]
    first, second, verdict, refused = done.stderr.splitlines()
    assert first.startswith("epoch 1, train") and second.startswith("epoch 1, validation")
    assert "--seed 0, not 1" in refused and "on rank" not in refused
    [run_dir] = (tmp_path / "runs").iterdir()
    judged = read_log(run_dir, "status.json")[0]["verdict"]
    # Whether waiting has cost enough for advice depends on the machine's load.
    limit = judged["during" if judged["bottleneck"] == "compute" else "bottleneck"]
    assert verdict.endswith(judged["advice"]) or verdict.startswith(f"waiting for {limit} ")
    assert main(["train", "--epochs", "1", "--run-dir", str(tmp_path / "alone")]) == 0
    assert read_log(run_dir) == [pytest.approx(line, abs=0.01) for line in read_log(tmp_path / "alone")]


@pytest.mark.parametrize("first", [0, 1])
def test_a_mistake_on_some_ranks_ends_the_job_and_is_printed_once(tmp_path, engine, first):
    program = """
    from headrace.scripts import main

    raise SystemExit(main(["train", *["missing.npz"] * (rank >= int(sys.argv[1]))]))
    """
    done = run(2, program, tmp_path, first, engine=engine)
    assert done.returncode == 1
    assert done.stderr.count("headrace: ") == 1 and "missing.npz" in done.stderr
    assert ("(on rank 1)" in done.stderr) == bool(first)


def test_a_wrong_option_is_printed_once(tmp_path, engine):
    done = launch(2, "-m", "headrace.scripts", "train", "--epochs", "0", cwd=tmp_path, engine=engine)
    assert done.returncode == 2
    assert done.stderr.count("is not a whole number") == 1
