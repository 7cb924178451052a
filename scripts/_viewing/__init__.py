"""The work of `headrace monitor` and `headrace report`, from a run folder's files alone: no torch, no MPI.

- `_records`: what the files hold, checked and with users' text made printable
- `_folder`: reads a run folder, while its files are being written
- `_state`: whether a run is alive, how far it has come, and its verdict
- `_load`: the stages' and ranks' figures over several intervals
- `_curves`: each metric over the steps
- `_standings`: the trainers of a job side by side
- `_words`: numbers as both viewers spell them
- `_screen` and `_live`: the monitor's layout, and its hold on the terminal
- `_page`, `_charts` and `_html`: the report's sections, its SVG, and its markup and style
- `_saving`: writes the report

Nothing is imported here, so that the monitor loads only what it needs.
"""
