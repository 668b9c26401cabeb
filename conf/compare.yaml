init: ???  # the models, as [A,B]: Hub ids, model folders or checkpoints, here or in a bucket
suite: ???  # a YAML file of tasks, seeds and learning rates, such as benchmarks/suite.yaml
output: ???  # the folder of scores; the same command again does only what is missing
data: null  # the folder that the suite's paths start from; that of the suite's file, unless set
untrained: false  # also score each model's untrained weights: those that its run began with, or else random ones
tasks: null  # only these of the suite's tasks or groups, such as [stsb,sst2]
seeds: null  # in place of the suite's, such as [0,1,2]
learning_rates: null  # in place of the suite's, for every task, such as [2e-5,3e-5,5e-5]
format: text  # of what is printed: text, or json as in OUTPUT/comparison.json
