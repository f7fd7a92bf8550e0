import platform
import subprocess
import sys

import pytest

# A new process has no freed memory from other tests, which the allocator could hand out or keep.
SCRIPT = """
import psutil
from ctrflow.allocator import keeping_freed_memory, release_freed_memory

def show_kept():
    print(round((psutil.Process().memory_info().rss - start) / 100e6))

def use_100_mb():
    bytearray(b"x") * 100_000_000

start = psutil.Process().memory_info().rss
with keeping_freed_memory():
    use_100_mb()
    use_100_mb()
    show_kept()
    release_freed_memory()
    show_kept()
    use_100_mb()
show_kept()
use_100_mb()
show_kept()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator takes these settings")
def test_freed_memory_is_reused_within_the_block_and_released_after_it():
    kept = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert kept == ["1", "0", "0", "0"]
