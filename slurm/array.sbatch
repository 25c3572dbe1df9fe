#!/bin/bash
# Usage: sbatch --array=1-N slurm/array.sbatch FILE
# Each task runs one line of FILE, which `python -m common.tools.sweep PLAN --list` writes.
# Submit from the folder and the shell in which you called that. Flags to sbatch override the lines below.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
# Two minutes before the time limit the run saves and requeues its own task, and later continues in the same log.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # how long torchrun lets the ranks save
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 # torchrun's --signals-to-handle

line=$(sed -n "${SLURM_ARRAY_TASK_ID:?give sbatch --array=1-N}p" -- "${1:?name the file of commands}")
eval "set -- ${line:?the file has no line for this task}" # the sweep has quoted its words
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
