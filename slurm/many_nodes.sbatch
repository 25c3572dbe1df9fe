#!/bin/bash
# Usage: sbatch --nodes=4 slurm/many_nodes.sbatch train_imagenet.py --dali --data DIR -a resnet50 --epochs 90
# Submit from a shell in which torchrun is on the PATH. Flags to sbatch override the lines below.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=48
#SBATCH --time=04:00:00
# Two minutes before the time limit the run saves and requeues itself, and later continues in the same log.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110 # how long torchrun lets the ranks save
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The inner shell reads each node's own SLURM_NODEID, which keeps rank 0 on the first node.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --master-addr="${MASTER_ADDR:-$first_node}" --master-port=$((29500 + SLURM_JOB_ID % 3000)) \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$@"
