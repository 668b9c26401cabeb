format_version: 1
output: phases
seed: 0
train:
  batch_size: 8
  micro_batch_size: 8
  warmup: 0.01
  schedule: linear
  decay: 0.2
  log_every: 1
  precision: fp32
  tf32: false
  activation_checkpointing: false
  compile: auto
  deterministic: false
  steps: 3
  tokens: null
  hours: null
  eval_every: 10000
  eval_examples: 20000
  eval_at_start: false
  initial_batch_size: null
  batch_warmup_steps: null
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
  every: 4
  minutes: 30.0
  keep: 9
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
data: shards
mixture: {}
mixture_exponent: null
init: null
init_layers: null
new_vocabulary: false
teacher: null
distillation:
  weight: null
  temperature: null
recipe: paper
model:
  architecture: bert
  num_hidden_layers: 1
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 12
  max_position_embeddings: 24
  dropout: 0.0
  local_attention: 128
  frequency_bias: false
  scaled_init: false
  global_rope_theta: null
  matching_head: false
objective:
  masks: stored
  mask_rate: null
  pairs: true
  match_weight: 0.0
phases:
  again:
    data: shards
    mixture: {}
    mixture_exponent: null
    steps: 3
    batch_size: 8
    micro_batch_size: 8
    lr: 0.005
    warmup: 0.0
    schedule: null
    mask_rate: null
    global_rope_theta: null
  third:
    data: shards
    mixture: {}
    mixture_exponent: null
    steps: 3
    batch_size: 8
    micro_batch_size: 8
    lr: 0.005
    warmup: 0.0
    schedule: null
    mask_rate: null
    global_rope_theta: null
  sop:
    data: more-sop
    mixture: {}
    mixture_exponent: null
    steps: 3
    batch_size: 8
    micro_batch_size: 8
    lr: 0.005
    warmup: 0.0
    schedule: null
    mask_rate: null
    global_rope_theta: null
validation: {}
minimal_pairs:
  data: null
  limit: 2000
  good_field: null
  bad_field: null
  format: auto
  encoding: auto
