# Every setting of release 1 with its default, and what each choice of a config group changes.
required: &required "???"

parts:
  corpus: &corpus
    format: auto
    layout: auto
    text_field: null
    encoding: auto
    on_bad_record: stop
    max_record_mb: 64
  text: &text
    text_field: null
    pair_field: null
    encoding: auto
    stride: null
    max_answer_length: 30
    null_threshold: null
  wandb: &wandb
    wandb.mode: auto
    wandb.project: bertscale
    wandb.entity: null
    wandb.name: null
    wandb.log_model: false
    wandb.stall_minutes: 5
  loop: &loop
    <<: *wandb
    output: *required
    seed: 0
    train.schedule: linear
    train.decay: 0.2
    train.micro_batch_size: auto
    train.precision: auto
    train.tf32: false
    train.activation_checkpointing: false
    train.compile: false
    train.deterministic: false
    train.log_every: 10
    deepspeed: {}
    checkpoint.every: 10000
    checkpoint.minutes: 30
    checkpoint.keep: 3
    faults.timeout: 600
    faults.max_skipped: 5
    optimizer.name: adamw
    optimizer.lr: 1.0e-4
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-6
    optimizer.weight_decay: 0.01
    optimizer.clip: 1.0
    zero.stage: 1
    zero.offload_optimizer: false
    zero.offload_parameters: false

defaults:
  vocab:
    <<: *corpus
    input: null
    output: *required
    size: 30522
    lowercase: true
    strip_accents: false
    min_frequency: 2
    sample_mb: 100
    base: null
    add: null
  shard:
    <<: *corpus
    input: *required
    output: *required
    tokenizer: *required
    max_length: 128
    pair_task: nsp
    dupe_factor: 10
    holdout: 0.01
    mask_rate: 0.15
    whole_word: false
    short_rate: 0.1
    language: en
    dedupe: true
    seed: 0
    shard_tokens: 16000000
    workers: null
    scratch: null
    beam_options: []
  inspect:
    data: *required
    format: text
    examples: 3
  train: &train
    <<: *loop
    data: *required
    init: null
    recipe: paper
    model.architecture: bert
    model.num_hidden_layers: 12
    model.hidden_size: 768
    model.num_attention_heads: 12
    model.intermediate_size: 3072
    model.local_attention: 128
    model.frequency_bias: false
    model.scaled_init: false
    model.max_position_embeddings: 512
    model.dropout: 0.1
    train.steps: 1000000
    train.tokens: null
    train.hours: null
    train.batch_size: 256
    train.warmup: 0.01
    train.eval_every: 10000
    train.eval_examples: 20000
    objective.masks: stored
    objective.mask_rate: null
    objective.pairs: true
    phases: {}
  plan:
    <<: *train
    output: run
    gpu: null
    num_gpus: 1
    gpus_per_node: 8
    utilization: 0.35
  evaluate:
    init: *required
    data: *required
    train.eval_examples: 20000
    train.micro_batch_size: 32
    train.precision: auto
  finetune:
    <<: [*text, *loop]
    init: *required
    task: classify
    data: null
    train_file: null
    eval_file: null
    test_file: null
    holdout: 0.1
    label_field: null
    max_length: 128
    seeds: []
    model.dropout: 0.1
    train.epochs: 3
    train.batch_size: 32
    train.warmup: 0.1
    optimizer.lr: 2.0e-5
  predict:
    <<: *text
    init: *required
    text: null
    pair: null
    input: null
    output: null
    top_k: 5
    batch_size: 32
    precision: fp32
    max_length: null
  export:
    run: *required
    output: *required
    step: null
  report:
    run: *required
    output: null
  dashboard:
    entity: *required
    project: bertscale
    name: bertscale
  demo:
    <<: *wandb
    output: runs/demo
    steps: null

choices:
  model=tiny: &tiny
    {model.num_hidden_layers: 2, model.hidden_size: 128, model.num_attention_heads: 2, model.intermediate_size: 512}
  model=mini: &mini
    {model.num_hidden_layers: 4, model.hidden_size: 256, model.num_attention_heads: 4, model.intermediate_size: 1024}
  model=small: &small
    {model.num_hidden_layers: 4, model.hidden_size: 512, model.num_attention_heads: 8, model.intermediate_size: 2048}
  model=medium:
    {model.num_hidden_layers: 8, model.hidden_size: 512, model.num_attention_heads: 8, model.intermediate_size: 2048}
  model=base: {}
  model=large: &large
    {model.num_hidden_layers: 24, model.hidden_size: 1024, model.num_attention_heads: 16, model.intermediate_size: 4096}
  optimizer=adamw: {}
  optimizer=lamb: &lamb {optimizer.name: lamb, optimizer.lr: 6.0e-3}
  optimizer=muon: &muon {optimizer.name: muon, optimizer.lr: 1.0e-3, optimizer.beta2: 0.98}
  zero=stage0: {zero.stage: 0}
  zero=stage1: {}
  zero=stage2: {zero.stage: 2}
  zero=stage3: {zero.stage: 3}
  recipe=paper: {}
  recipe=two_phase phases.long.data=shards:
    recipe: two_phase
    train.steps: 900000
    train.warmup: 0.0111111
    phases.long.data: shards
    phases.long.steps: 100000
    phases.long.batch_size: 256
    phases.long.micro_batch_size: auto
    phases.long.lr: 1.0e-5
    phases.long.warmup: 0.01
  recipe=large_batch phases.long.data=shards:
    <<: [*large, *lamb]
    recipe: large_batch
    train.steps: 7038
    train.batch_size: 65536
    train.warmup: 0.2843
    train.log_every: 1
    train.eval_every: 200
    checkpoint.every: 200
    phases.long.data: shards
    phases.long.steps: 1563
    phases.long.batch_size: 32768
    phases.long.micro_batch_size: auto
    phases.long.lr: 4.0e-3
    phases.long.warmup: 0.128
  recipe=fast: &fast
    <<: *muon
    recipe: fast
    model.architecture: modernbert
    model.scaled_init: true
    model.max_position_embeddings: 8192
    model.dropout: 0.0
    optimizer.lr: 8.0e-4
    objective.masks: token
    objective.mask_rate: 0.3
    objective.pairs: false
    train.schedule: wsd
    train.warmup: 0.05
  recipe=fast model=tiny: {<<: [*tiny, *fast], optimizer.lr: 3.0e-3, model.local_attention: 16}
  recipe=fast model=mini: {<<: [*mini, *fast], optimizer.lr: 2.0e-3, model.local_attention: 16}
  recipe=fast model=small: {<<: [*small, *fast], optimizer.lr: 1.0e-3, model.local_attention: 64}
  recipe=fast model=large: {<<: [*large, *fast], optimizer.lr: 5.0e-4}

# Those that differ from the defaults of `finetune`, and the scores that each task gives.
tasks:
  classify: {scores: [accuracy, f1, matthews]}
  regress: {scores: [pearson, spearman]}
  cola: {scores: [matthews, accuracy]}
  sst2: {scores: [accuracy]}
  mrpc: {scores: [accuracy, f1]}
  stsb: {scores: [pearson, spearman]}
  qqp: {scores: [accuracy, f1]}
  mnli: {scores: [accuracy]}
  qnli: {scores: [accuracy]}
  rte: {scores: [accuracy]}
  wnli: {scores: [accuracy]}
  ner: {scores: [f1, precision, recall], settings: {optimizer.lr: 5.0e-5}}
  squad: {scores: [exact_match, f1], settings: {optimizer.lr: 5.0e-5, max_length: 384}}
  squad2:
    scores: [exact_match, f1, has_answer_f1, no_answer_f1, best_f1, best_null_threshold]
    settings: {optimizer.lr: 5.0e-5, max_length: 384, null_threshold: 0.0, train.epochs: 2, train.batch_size: 48}
