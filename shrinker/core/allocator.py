"""Stops glibc from handing every freed tensor back to the system, only to fetch it again page by page."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_KEPT_BYTES = 1 << 30
_LARGEST_KEPT_BLOCK = 32 << 20  # the most that older versions of glibc accept


def keep_freed_memory() -> None:
    """This affects the whole process, so only lessons and the command line call it. A user's own setting stands."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Either setting stops glibc from adapting the other, and the second alone would slow it down.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def release_freed_memory() -> None:
    """Before something large is mapped beside it. Freed blocks are of no use to that, or to another thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
