validation: {}  # sets that are only scored, each as validation.NAME=SHARDS
minimal_pairs:
  data: null  # a file, folder, glob or [list,of,them] with a good and a bad sentence in each record, as in BLiMP
  good_field: null  # the column of the good sentences; found if it is sentence_good, good_sentence, good or grammatical
  bad_field: null  # likewise, if it is sentence_bad, bad_sentence, bad or ungrammatical
  format: auto  # jsonl, json, csv, tsv (no quoting), parquet or arrow
  encoding: auto  # UTF-8, or UTF-16 with a byte order mark; name any other, such as cp1252 or gb18030
