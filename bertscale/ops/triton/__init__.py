"""Triton kernels for all that is not a matmul. Each reads and writes its tensors once, and computes in fp32.

None has atomics or tunes itself, so a result repeats bit for bit. A size that varies between micro-batches is named in
`do_not_specialize`, or a rank would compile again in mid-run. A pointer that is None leaves its part of a kernel out.
With TRITON_INTERPRET=1 they run on a CPU.
"""
