format_version: 1
text_field: null
pair_field: null
encoding: auto
max_length: 128
stride: null
max_answer_length: 30
null_threshold: null
output: finetune
seed: 0
train:
  batch_size: 4
  micro_batch_size: 4
  warmup: 0.1
  schedule: linear
  decay: 0.2
  log_every: 1
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  epochs: 1.0
optimizer:
  name: adamw
  lr: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-06
  weight_decay: 0.01
  clip: 1.0
zero:
  stage: 1
  offload_optimizer: false
  offload_parameters: false
deepspeed: {}
checkpoint:
  every: 2
  minutes: 30.0
  keep: 9
faults:
  timeout: 600.0
  max_skipped: 5
wandb:
  mode: disabled
  project: bertscale
  entity: null
  name: null
  log_model: false
  stall_minutes: 5.0
init: xlm-roberta
task: classify
data: null
train_file:
- pairs.jsonl
eval_file: null
test_file: null
holdout: 0.0
label_field: null
seeds: []
model:
  dropout: 0.1
