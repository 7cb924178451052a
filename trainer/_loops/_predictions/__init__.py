"""`Trainer.predict`: a model's outputs in Zarr, in the reader's order.

_pass         running the model over the loader
_rows         from rows as they were computed to chunks in order
_stitching    from tiles to the rows that they were cut from
_destination  a folder that appears whole
"""
