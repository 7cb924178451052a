"""`Trainer.predict`: a model's outputs in Zarr, in the reader's order.

_pass         running the model over the loader
_rows         from rows as they were computed to chunks in order
_destination  a folder that appears whole
"""
