defaults:
  - train
  - _draft
  - _self_

gpu: null  # such as a100 or h100; that of measured=, or else this machine's own device, unless set
num_gpus: 1  # over all nodes
gpus_per_node: 8
measured: null  # a file that holds the output of `bertscale check format=json`, whose speeds replace the assumed ones
utilization: null  # model FLOPs utilization (MFU) to assume in place of the estimate, such as perf/mfu of a short run
output: run  # for the printed command; a run that has begun there keeps its order of examples
