# @package _global_
# SQuAD 1.1: the answer is a span of the passage.
task: squad
optimizer:
  lr: 5.0e-5
