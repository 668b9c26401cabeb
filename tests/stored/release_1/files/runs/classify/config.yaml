format_version: 1
text_field: null
pair_field: null
encoding: auto
max_length: 32
stride: null
max_answer_length: 30
null_threshold: null
output: runs/classify
seed: 0
train:
  batch_size: 8
  micro_batch_size: 8
  warmup: 0.1
  schedule: linear
  decay: 0.2
  log_every: 1
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  epochs: 3.0
optimizer:
  name: adamw
  lr: 0.02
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
  every: 4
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
init: runs/bert/model
task: classify
data: tasks/classify
train_file: null
eval_file: null
test_file: null
holdout: 0.1
label_field: null
seeds: []
model:
  dropout: 0.1
