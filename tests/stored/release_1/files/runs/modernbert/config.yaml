format_version: 1
output: runs/modernbert
seed: 0
train:
  batch_size: 8
  micro_batch_size: 8
  warmup: 0.05
  schedule: wsd
  decay: 0.2
  log_every: 1
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  steps: 10
  tokens: null
  hours: null
  eval_every: 3
  eval_examples: 20000
optimizer:
  name: muon
  lr: 0.02
  beta1: 0.9
  beta2: 0.98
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
data: shards
init: null
recipe: fast
model:
  architecture: modernbert
  num_hidden_layers: 2
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 12
  max_position_embeddings: 8192
  dropout: 0.0
  local_attention: 8
  frequency_bias: false
  scaled_init: true
objective:
  masks: token
  mask_rate: 0.3
  pairs: false
phases: {}
