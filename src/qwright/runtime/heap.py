"""Have glibc give freed memory back to the system. Other C libraries do so unasked."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT, _MAPPED_FROM = 8 << 20, 4 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_heap_small() -> None:
    """Trade a little time for memory, from now on. Each thread would keep up to 64 MB."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)


def trim_heap() -> None:
    """Give back the free pages between those in use."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
