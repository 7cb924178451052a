"""The work of `_jpeg`, with Headrace's store keeping the decoded pixels."""

from headrace.store import DataStore

from . import _photos
from ._workload import Contender, Epoch, Source, Workload


def _headrace(source: Source) -> Epoch:
    return _photos.headrace(source, DataStore(decoded=True))


def _decoded_by_hand(source: Source) -> Epoch:
    return _photos.dataloader([_photos.as_tensor(file) for file in _photos.epoch_files(source)], lambda x: x)


WORKLOAD = Workload(
    "From a decoded store to 224 px: random resized crop, flip and normalisation, in batches of 32",
    [
        Contender("Headrace", _headrace),
        _photos.torchvision_from_files(target=7),
        Contender("DataLoader, torchvision, decoded beforehand", _decoded_by_hand),
    ],
    _photos.TOLERANCES,
)
