"""Short scripts to copy. Run one with `python -m headrace.scripts.examples.NAME`."""
