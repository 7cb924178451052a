"""What kind of storage a folder is on."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_MOUNTS = Path("/proc/self/mounts")
_ON_DISKS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "ntfs3"})
#: Block devices that are memory, or on another host.
_NO_DISKS = ("/dev/ram", "/dev/zram", "/dev/nbd", "/dev/rbd")


def mount_of(path: Path) -> tuple[str, str]:
    """The device and the kind of file system that hold `path`. Both are empty where nothing tells."""
    mounts = {}
    with suppress(OSError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            device, place, kind, *_ = line.split()
            mounts[Path(place.replace(r"\040", " "))] = device, kind
    real = Path(os.path.realpath(path))
    return next((mounts[folder] for folder in (real, *real.parents) if folder in mounts), ("", ""))


def is_on_local_disk(path: Path) -> bool:
    device, kind = mount_of(path)
    try:
        if kind == "overlay":
            # A container cannot see what is under its files, but memory would not be larger than the host's.
            return shutil.disk_usage(path).total > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if not kind:  # as on macOS, whose temporary folders are on the system's disk
            return path.stat().st_dev == Path("/var/tmp").stat().st_dev
    except OSError:
        return False
    return kind in _ON_DISKS and not device.startswith(_NO_DISKS)


def local_scratch() -> Path | None:
    """The first of the usual folders for temporary files that is on a disk of this host."""
    given = [os.environ.get(name) for name in ("SLURM_TMPDIR", "TMPDIR")]
    for folder in map(Path, filter(None, [*given, tempfile.gettempdir(), "/var/tmp", "/tmp"])):
        if os.access(folder, os.W_OK | os.X_OK) and is_on_local_disk(folder):
            return folder.absolute()
    return None
