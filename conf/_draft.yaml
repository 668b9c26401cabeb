data: null  # the folder that `bertscale shard` wrote; without it, synthetic examples of full length
max_length: null  # without data=, the length of an example: 128 unless set, and 512 in later phases
vocab_size: null  # without data=, the size of a new vocabulary: 30,522 unless set
format: text  # or json
