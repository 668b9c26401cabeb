init: ???  # a Hub id or model folder
data: ???  # the folder that `bertscale shard` wrote
train:
  eval_examples: 20000  # the most validation examples to score
  micro_batch_size: 32  # examples in one forward pass
  precision: auto  # fp32, bf16, fp16, or auto: bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU
