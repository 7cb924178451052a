"""Running a loader's list of transforms.

_chain       `Chain`: the list, run on each parcel
_refusals    what cannot be in the list
_fusion      the steps that compute it: `ToFloat` and `Normalize` run as one
_image_path  the leading steps as one pass over each image
_canvas      one image in that pass
_sizes       the check that a batch's images have one size
"""

from ._chain import Chain

__all__ = ["Chain"]
