"""The CPU backend: kernels written in Python that emit LLVM IR, run by a team of threads."""
