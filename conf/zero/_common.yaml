offload_optimizer: false  # keep the optimizer's state in host memory
offload_parameters: false  # keep the weights in host memory; needs stage 3
