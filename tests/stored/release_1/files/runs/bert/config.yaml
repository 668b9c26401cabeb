format_version: 1
output: runs/bert
seed: 0
train:
  batch_size: 8
  micro_batch_size: 8
  warmup: 0.01
  schedule: linear
  decay: 0.2
  log_every: 10
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  steps: 40
  tokens: null
  hours: null
  eval_every: 20
  eval_examples: 20000
optimizer:
  name: lamb
  lr: 0.03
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
  keep: 1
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
data: shards
init: null
recipe: paper
model:
  architecture: bert
  num_hidden_layers: 2
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 12
  max_position_embeddings: 48
  dropout: 0.1
  local_attention: 128
  frequency_bias: false
  scaled_init: true
objective:
  masks: stored
  mask_rate: null
  pairs: true
phases: {}
