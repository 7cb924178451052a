"""What the other folders may use of this one, beyond its public names."""

from ._data._batch import Batch, Delivery, fields_by_name
from ._data._columns import Indices
from ._data._devices import doubles_on_host, widest_float
from ._data._extras import require
from ._data._parcel import Form
from ._data._reader import Field, Reader
from ._data._tensors import map_tensors
from ._data._tiling import Tiling
from ._data._variable import extent, last, meeting
from ._loader._from_torch import UNSEEDED_SPLIT, chosen_rows, datasets_beneath
from ._loader._loader import core_of
from ._loader._options import named_device
from ._loader._other_trainers import adapted
from ._views._patches import Patches
from ._views._view import earlier_readings, fields_of, first_missing, image_fields, leaves
