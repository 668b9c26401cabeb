# @package _global_
# SQuAD 2.0: the answer is a span of the passage, or there is none.
task: squad2
train:
  epochs: 2
  batch_size: 48
optimizer:
  lr: 5.0e-5
