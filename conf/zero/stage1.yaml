defaults:
  - _common
  - _self_

stage: 1  # what ZeRO partitions across ranks: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too
