from setuptools import setup

setup(
    cffi_modules=["csrc/build.py:ffi"],
    # cffi keeps to the stable ABI, so one wheel serves every supported Python.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
