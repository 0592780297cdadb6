"""Builds fastdp._devscan. The header is the only copy of the declarations."""

from pathlib import Path

from cffi import FFI

header = Path(__file__).with_name("devscan.h").read_text()

ffi = FFI()
ffi.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
ffi.set_source(
    "fastdp._devscan",
    '#include "devscan.h"',
    sources=["csrc/devscan.c", "csrc/memory.c", "csrc/parse.c"],
    depends=["csrc/devscan.h", "csrc/parse.h"],
    include_dirs=["csrc"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra"],
    py_limited_api=True,
)
