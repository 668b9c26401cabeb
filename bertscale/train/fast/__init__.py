"""The fast path, `train.compile`: Triton kernels on fixed shapes, in CUDA graphs, after a trial on the device."""
