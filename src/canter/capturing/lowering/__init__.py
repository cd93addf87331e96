"""From recorded calls to the LLVM text of a few fused kernels."""
