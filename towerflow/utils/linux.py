"""Every call that only Linux has. Elsewhere, towerflow starts no processes."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import signal
import socket
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE, _MNT_DETACH = 1, 32, 1 << 12, 1 << 14, 1 << 19, 2
_SIOCGIFADDR = 0x8915
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Keeping larger blocks too fragments the heap, which costs a ResNet-50 step half as much memory again.
_M_ARENA_MAX = -8
_NOTABLE_BYTES = 8 << 20
_KEEP_BELOW_BYTES, _MAP_FROM_BYTES = 16 << 20, 256 << 10
_thresholds: list[int] = []  # the sizes from which glibc has been told to map blocks; the last holds


def is_linux() -> bool:
    """Return whether this process runs on Linux."""
    return sys.platform == "linux"


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def take_own_mounts() -> bool:
    """Give this process a mount namespace of its own, and return whether the system has allowed that."""
    if not is_linux() or len(os.listdir("/proc/self/task")) > 1:  # other threads would stay outside it
        return False
    if (child := os.fork()) == 0:  # a trial, as AppArmor may allow the first step and not the rest, for good
        os._exit(0 if _enter_mount_namespace() else 1)
    return os.waitpid(child, 0)[1] == 0 and _enter_mount_namespace()


def _enter_mount_namespace() -> bool:
    user, group = os.geteuid(), os.getegid()
    if _libc().unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)):
        return False
    if user:  # only root may mount without a user namespace. The user keeps the same ids in it.
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            try:
                Path("/proc/self", name).write_text(text)
            except OSError:
                return False
    return _libc().mount(None, b"/", None, _MS_REC | _MS_SLAVE, None) == 0


@contextlib.contextmanager
def read_only(folder: Path) -> Iterator[None]:
    """After `take_own_mounts`, make `folder` read-only for this process and its children within the block."""
    path, kept = os.fsencode(folder), os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    is_mounted = _libc().mount(path, path, None, _MS_BIND | _MS_REC, None) == 0
    try:
        if is_mounted:
            _libc().mount(None, path, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | kept, None)
        yield
    finally:
        if is_mounted:
            _libc().umount2(path, _MNT_DETACH)


class SharedBlock:
    """Memory that processes share through a file descriptor. It has no name, so nothing can be left behind."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)

    @classmethod
    def empty(cls) -> "SharedBlock":
        """Return a new block of size 0."""
        # Through libc, as conda's Python is built without os.memfd_create.
        if (fd := _libc().memfd_create(b"towerflow", _MFD_CLOEXEC)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return cls(fd)

    @classmethod
    def allocate(cls, size: int) -> "SharedBlock":
        """Return a new block of `size` bytes, or raise an OSError if there is no memory for it."""
        block = cls.empty()
        # Reserving the pages turns a later bus error into an OSError now.
        os.posix_fallocate(block.fd, 0, max(size, 1))
        return block

    @property
    def size(self) -> int:
        """Return the block's size in bytes."""
        return os.fstat(self.fd).st_size

    def map(self, copy_on_write: bool = False) -> mmap.mmap:
        """Return a memory map of the whole block. With `copy_on_write`, other processes don't see its writes."""
        return mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_WRITE)


def aligned(size: int) -> int:
    """Return `size` rounded up to torch's own alignment, on which the exact results of some kernels depend."""
    return -(-size // 64) * 64


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent, whose pid is `parent`, ends. If it has, exit now."""
    _libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def usable_cores() -> int:
    """Return the number of CPU cores that this process may run on, within a container's quota."""
    if not is_linux():
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def open_files_limit() -> int:
    """Return the number of files that this process may have open at once."""
    return os.sysconf("SC_OPEN_MAX")


def _bytes_in(file: str, field: str) -> int:
    lines = Path(file).read_text(errors="replace").splitlines()
    return 1024 * next((int(line.split()[1]) for line in lines if line.startswith(f"{field}:")), 0)


def available_memory() -> int:
    """Return the bytes of memory that the machine can still hand out without swapping."""
    return _bytes_in("/proc/meminfo", "MemAvailable")


def peak_memory() -> float:
    """Return this process's peak resident memory in bytes, or NaN elsewhere than on Linux."""
    return _bytes_in("/proc/self/status", "VmHWM") if is_linux() else math.nan


def interface_addresses() -> dict[bytes, str]:
    """Return a map from each of this machine's packed IP addresses to the name of its network interface."""
    import fcntl

    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                names[fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]] = name
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        names.update({bytes.fromhex(row[0]): row[-1] for row in rows})
    return names


def _glibc() -> ctypes.CDLL | None:
    libc = _libc() if is_linux() else None
    return libc if hasattr(libc, "malloc_trim") else None


def return_freed_memory() -> None:
    """Have glibc hand the heap's free memory back to the kernel."""
    if libc := _glibc():
        libc.malloc_trim(0)


class _HeapCounts(ctypes.Structure):
    """What mallinfo2 returns."""

    _fields_ = [("each", ctypes.c_size_t * 10)]


def read_heap() -> tuple[int, int]:
    """Return the bytes that this process has resident, and those that it has allocated, or zeros without glibc 2.33."""
    if (mallinfo := getattr(_glibc(), "mallinfo2", None)) is None:
        return 0, 0
    mallinfo.restype = _HeapCounts
    counts = mallinfo().each
    return int(_bytes_in("/proc/self/status", "VmRSS")), counts[4] + counts[7]  # in mappings, and in the heaps


def return_holes(before: tuple[int, int]) -> bool:
    """If most of what the process has taken since `read_heap` is free again, hand that back and return True.

    Small blocks that outlive large ones leave holes, which glibc cannot use for aligned blocks of the same size.
    """
    grown, kept = (now - earlier for now, earlier in zip(read_heap(), before, strict=True))
    if has_holes := grown > max(4 * kept, _NOTABLE_BYTES):
        return_freed_memory()
    return has_holes


def share_heaps_among_threads() -> None:
    """Have glibc give new threads no heaps of their own, where what one has freed would be of no use to the next."""
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from handing activations back to the kernel, only to fault them in again next step."""
    libc = _glibc()
    if libc is None or os.environ.get("TOWERFLOW_KEEP_MEMORY") == "0":
        yield
        return
    _thresholds.append(_KEEP_BELOW_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _KEEP_BELOW_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _thresholds.pop()
        # The limits that glibc itself settles on in a program that frees large blocks.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


@contextlib.contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Within `keeping_freed_memory`, keep large blocks out of the heap, where each would leave a hole too small for
    the next of its size. That costs page faults, and so is for work whose memory matters more than its speed.
    """
    if (libc := _glibc()) is None or not _thresholds:
        yield
        return
    _thresholds.append(_MAP_FROM_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAP_FROM_BYTES)
    try:
        yield
    finally:
        _thresholds.pop()
        libc.mallopt(_M_MMAP_THRESHOLD, _thresholds[-1])
