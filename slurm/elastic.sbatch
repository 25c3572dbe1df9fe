#!/bin/bash
# Usage: sbatch --nodes=4 slurm/elastic.sbatch train_imagenet.py --dali --data DIR -a resnet50 --global-batch 4096
# As many_nodes.sbatch, but the job goes on when a node other than the first is lost, down to MIN_NODES (default: 1).
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=48
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110   # how long torchrun lets the ranks save
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # or torchrun's agents time out when the nodes change
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'exec torchrun --rdzv-conf="is_host=$((SLURM_NODEID == 0))" "$@"' torchrun \
    --nnodes="${MIN_NODES:-1}:$SLURM_JOB_NUM_NODES" --max-restarts=10 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${MASTER_ADDR:-$first_node}:$((29500 + SLURM_JOB_ID % 3000))" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$@"
