format_version: 1
text_field: null
pair_field: null
format: auto
encoding: auto
max_length: 32
stride: null
max_answer_length: 30
null_threshold: null
threshold: null
output: sweep/optimizer.lr=0.02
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
  compile: auto
  deterministic: false
  epochs: 1.0
  patience: null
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
  every: 10000
  minutes: 30.0
  keep: 3
  keep_every: null
  keep_best: false
  mirror: null
faults:
  timeout: 600.0
  max_skipped: 5
  max_high_steps: auto
wandb:
  mode: disabled
  project: bertscale
  entity: null
  name: null
  log_model: false
  stall_minutes: 5.0
tensorboard: false
tracker: null
init: runs/bert/model
task: classify
data: tasks/classify
train_file: null
eval_file: null
test_file: null
holdout: 0.1
train_limit: null
label_field: null
label_names: null
skip_labels: null
label_delimiter: null
class_weights: null
best_by: null
seeds: []
model:
  dropout: 0.0
