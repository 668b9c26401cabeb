format_version: 1
output: train
seed: 0
train:
  batch_size: 4
  micro_batch_size: 4
  warmup: 0.01
  schedule: linear
  decay: 0.2
  log_every: 1
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: false
  deterministic: false
  steps: 4
  tokens: null
  hours: null
  eval_every: 10000
  eval_examples: 20000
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
data: xlm-roberta-pairs
init: xlm-roberta
recipe: paper
model:
  architecture: bert
  num_hidden_layers: 12
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
  dropout: 0.1
  local_attention: 128
  frequency_bias: false
  scaled_init: false
objective:
  masks: word
  mask_rate: null
  pairs: true
phases: {}
