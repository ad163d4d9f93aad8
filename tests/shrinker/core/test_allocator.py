import ctypes
import os
import platform
import subprocess
import sys

import pytest

from shrinker.core.allocator import keep_freed_memory

TUNINGS = {
    "GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072",
    "MALLOC_TRIM_THRESHOLD_": "131072",
    "MALLOC_MMAP_THRESHOLD_": "131072",
}
PROGRAM = """
import ctypes
from shrinker.core.allocator import keep_freed_memory

keep_freed_memory()
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
before = libc.sbrk(ctypes.c_ssize_t(0))
libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(16 << 20))))
print(libc.sbrk(ctypes.c_ssize_t(0)) - before > 8 << 20)
"""


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for name in TUNINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("own", [None, *TUNINGS])
def test_a_freed_block_stays_in_the_heap_unless_the_user_has_tuned_it(own):
    environment = os.environ | ({own: TUNINGS[own]} if own else {})
    kept = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert kept.strip() == str(own is None)


def test_another_c_library_is_not_called(monkeypatch):
    opened = []
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(ctypes, "CDLL", opened.append)
    keep_freed_memory()
    assert not opened
