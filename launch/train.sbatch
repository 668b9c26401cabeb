#!/usr/bin/env bash
# Pretraining under Slurm, one task a GPU. Five minutes before the time limit the run saves and is queued again.
#
#   sbatch --nodes=4 launch/train.sbatch data=SHARDS output=RUN model=large
#
#SBATCH --job-name=bertscale
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

retries=3  # in a row, after attempts that wrote no new checkpoint
max_restarts=50  # after these no failure is retried: on empty disks, a fetched checkpoint looks new
stopped=75
diverged=65
taken_over=73
stopped_by_a_person=130
export BERTSCALE_SIGINT_STATUS=$stopped_by_a_person  # W&B's Stop button sends SIGINT

# SIGTERM reaches this script on scancel, which is final, and when Slurm itself will queue the job again.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

run=
for word in "$@"; do [[ $word == output=* ]] && run=${word#output=}; done
[[ $run ]] || run=$(python -m bertscale train "$@" --cfg job --resolve --package output) || exit
checkpoints() { ls -d "$run"/{,*/}checkpoints/step-* 2>/dev/null | grep 'step-[0-9]*$'; }  # of a sweep's runs too
before=$(checkpoints)
$ended_by_slurm && exit 1

# The ranks are Slurm's own tasks, with no launcher between, so its signals reach them.
# Slurm 22.05 and 23.02 do not pass --cpus-per-task on to srun, which would leave each rank one core.
srun --kill-on-bad-exit=0 --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
  exec python -m bertscale train "$@"' rank "$@"
status=$?

# The run folder remembers the restart count at which the fruitless attempts began.
restarts=${SLURM_RESTART_COUNT:-0}
note=$run/.slurm-$SLURM_JOB_ID
[[ $(checkpoints) != "$before" && $status != 0 ]] && echo $((restarts + 1)) > "$note"
fruitless_since=$(cat "$note" 2>/dev/null)
fruitless=$((restarts + 1 - ${fruitless_since:-0}))

if $ended_by_slurm || ((status == 0 || status == diverged || status == taken_over || status == stopped_by_a_person)); then
  exit "$status"
elif ((fruitless > retries)); then
  echo "bertscale: $fruitless attempts in a row wrote no checkpoint, so the job is not queued again." >&2
elif ((status != stopped && restarts >= max_restarts)); then
  echo "bertscale: the job has failed after $restarts restarts, so it is not queued again." >&2
else
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
