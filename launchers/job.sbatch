#!/usr/bin/env bash
# The job that slurm.sh submits. Its arguments are the command for each task.
#SBATCH --job-name=dist-glue
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
set -u

# scancel and pre-emption send SIGTERM to this shell as well as to the ranks. It keeps running until they have saved.
trap : TERM
# After a failure the ranks' watchdog terminates them and reports the cause.
# --wait is for a rank that died before it joined.
srun --export=ALL --kill-on-bad-exit=0 --wait=30 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@"
status=$?

if ((status == 128 + $(kill -l USR1))); then
    # One task's SLURM_JOB_ID equals the array's id, which would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit $status
