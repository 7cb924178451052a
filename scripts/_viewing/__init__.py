"""The work of `headrace monitor` and `headrace report`, from a run folder's files alone: no torch, no MPI.

- `_records`: what the files hold, checked and with users' text made printable
- `_folder`: reads a run folder, while its files are being written
- `_history`: a trainer's stages, ranks and metrics over time
- `_words`: figures as both viewers spell them
- `_state`: whether a run is alive, how far it has come, its verdict, and its trainers side by side
- `_screen`: the monitor
- `_page`, `_charts` and `_html`: the report, its SVG, and its markup and style

Nothing is imported here, so that the monitor loads only what it needs.
"""
