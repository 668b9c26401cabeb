data: ???  # a folder of shards; local, s3:// or gs://
format: text  # or json
examples: 3  # how many to decode and show; and how many dropped documents for each reason, up to 5
