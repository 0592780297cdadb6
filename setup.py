import sys

from setuptools import setup

setup(
    # Elsewhere only kubectl-fastdp is of use, and that does without the C module.
    cffi_modules=["csrc/build.py:ffi"] if sys.platform == "linux" else [],
    # cffi keeps to the stable ABI, so one wheel serves every supported Python.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
