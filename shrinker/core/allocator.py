"""Tuning glibc's allocator. By default it returns every freed tensor to the system, and page faults fetch it again."""

import ctypes
import os
import platform

# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_KEPT_BYTES = 2**30
_LARGEST_KEPT_BLOCK = 32 * 2**20  # the most that older versions of glibc accept


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse, unless the user has tuned it already.

    This affects the whole process, so call it from an entry point, and never from library code.
    """
    if _is_tuned_by_user() or not _uses_glibc():
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Either setting stops glibc from adapting the other, and the second alone would slow it down.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def release_freed_memory() -> None:
    """Return freed memory to the system. A large mapped file or another thread could not reuse it otherwise."""
    if _uses_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _uses_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _is_tuned_by_user() -> bool:
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return True
    return "MALLOC_TRIM_THRESHOLD_" in os.environ or "MALLOC_MMAP_THRESHOLD_" in os.environ
