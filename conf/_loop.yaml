seed: 0
train:
  schedule: linear  # after the warm-up the rate falls to zero: linear, cosine, or wsd, which holds it until the last steps
  decay: 0.2  # under wsd, the fraction of the steps over which the rate falls
  micro_batch_size: auto  # the most examples in one pass on one rank, or auto; accumulation makes up the rest
  precision: auto  # fp32, bf16, fp16, or auto: bf16 where the hardware is quick at it
  tf32: false  # on CUDA, let fp32 matmuls round their inputs to TF32
  activation_checkpointing: false  # recompute each layer in the backward pass: far less memory, a third more work
  compile: auto  # torch.compile the layers and the loss: true, false, or auto, for a CUDA run long enough to repay it
  deterministic: false  # on CUDA, only kernels that repeat bit for bit; a CPU always does
  log_every: 10
deepspeed: {}  # more DeepSpeed keys, such as deepspeed.wall_clock_breakdown=true
checkpoint:
  every: 10000  # steps
  minutes: 30  # or this long after the last one, if that is sooner; null for never
  keep: 3
faults:
  timeout: 600  # seconds without progress before a hung job ends itself
  max_skipped: 5  # non-finite steps in a row that stop the run
