# @package _global_
# Your own labels, any number of them for a text or a pair.
task: multilabel
