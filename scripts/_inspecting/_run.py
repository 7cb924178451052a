"""`headrace inspect`, from its options to its last line."""

import argparse

from .._ranks import by_first_rank
from .._reading import Reader, open_named
from .._terminal import say
from ._check import check
from ._picture import save_picture
from ._summary import show_chunks, show_classes, show_fields


def inspect(options: argparse.Namespace) -> None:
    reader = _open(options)
    say(f"{options.data}: {len(reader):,} samples")
    show_fields(reader)
    show_chunks(reader)
    labels = options.labels or ("labels" if "labels" in reader.fields else None)
    if labels is not None:
        show_classes(labels, open_named(options.data, {labels: labels}, dict(options.option)))
    # The check comes first, because a bad sample may stop the picture.
    if options.check:
        by_first_rank(lambda: check(reader))
    if options.picture is not None:
        save_picture(options, reader, labels)


def _open(options: argparse.Namespace) -> Reader:
    """Each array or column keeps its name. Without --samples, all are opened."""
    if options.samples is None:
        return open_named(options.data, None, dict(options.option))
    names = ",".join(filter(None, [options.samples, options.labels, options.responses])).split(",")
    return open_named(options.data, {name: name for name in names}, dict(options.option))
