wandb:
  mode: auto  # auto (as WANDB_MODE says; else online if a key is set up, else offline), online, offline or disabled
  project: ${oc.env:WANDB_PROJECT,bertscale}
  entity: null  # your default team, unless set
  name: null  # the run folder's name, unless set
  log_model: false  # upload the finished model as an artifact
  examples: false  # also send filled-in masks, which quote the corpus; the local report always has them
  stall_minutes: 5  # alert when no step has finished for this long
