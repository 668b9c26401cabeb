seeds: [0, 1]
learning_rates: [0.01]
finetune: {max_length: 32, train: {epochs: 1, batch_size: 8, precision: fp32}}
tasks:
  kinds: {task: classify, data: tasks/classify, metric: accuracy}
