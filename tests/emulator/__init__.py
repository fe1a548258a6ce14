"""Runs unchanged Metal kernels on the host, behind the interface of `mx.fast.metal_kernel`.

MLX writes the kernel's signature (`kernel`), clang compiles it as C++ with real address spaces (`compiler`,
`lint`, `include/`), every load and store is routed through a check (`instrument`), and each GPU thread runs
as a fiber (`runtime.c`). It says nothing about speed, nor proves that Apple's compiler accepts a source.
"""
