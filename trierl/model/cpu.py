"""A setting of the allocator that makes a CPU's steps faster."""

import ctypes
import os
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from malloc.h


def keep_freed_memory(keep: bool = True) -> None:
    """Otherwise glibc returns each large tensor to the system, which clears the next one's pages.

    It holds for the whole process, so a user's own settings for the allocator come first. Without
    `keep`, glibc gets its defaults back.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
        libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**17)
        # Small freed pieces would keep large ones from joining up.
        libc.mallopt(M_MXFAST, 0 if keep else 128)
        if not keep:
            libc.malloc_trim(0)
