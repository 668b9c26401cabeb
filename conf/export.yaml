run: ???  # a run folder, or one of its checkpoints/step-N folders
output: ???  # a new or empty folder
step: null  # the checkpoint to take; the latest valid one, unless set
