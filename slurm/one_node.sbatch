#!/bin/bash
# Usage: sbatch slurm/one_node.sbatch train_imagenet.py --dali --data DIR -a resnet50 --epochs 90
# Submit from a shell in which torchrun is on the PATH. Flags to sbatch override the lines below.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=48
#SBATCH --time=04:00:00
# Two minutes before the time limit the run saves and requeues itself, and later continues in the same log.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # how long torchrun lets the ranks save

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --standalone --local-addr=127.0.0.1 \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$@"
