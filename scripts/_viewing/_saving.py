"""Writing the report."""

import os
import sys
import time
from pathlib import Path

from .._terminal import show
from ._folder import read_run, runs_nearby
from ._page import page


def report(folder: Path, trainer: int | None, output: Path) -> None:
    run = read_run(folder, trainer)
    if all(trainer.empty for trainer in run.trainers):
        cause = " ".join(run.notes[:3]) or "A run writes status.json, metrics.jsonl and stages.jsonl."
        raise ValueError(
            f"{folder} has no readable logs, so there is nothing to report. {cause}{runs_nearby(folder)}"
        )
    html = page(run, time.time())
    draft = output.with_name(f".report-{os.getpid()}.partial")
    try:
        draft.write_text(html, encoding="utf-8")
        draft.replace(output)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise OSError(
            f"{output} cannot be written: {error.strerror}. Choose another place with --output."
        ) from None
    for note in run.notes:
        print(f"headrace: {note}", file=sys.stderr)
    show(f"Wrote {output}")
