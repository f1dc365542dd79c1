#!/bin/bash
# Distil on four nodes of eight GPUs under Slurm. It has not been run on a cluster.
#
#   sbatch examples/training/multi_node.sbatch STUDENT OUT --teacher TEACHER --config examples/training/reasoning.yaml
#
# Every node must see the models, the data and OUT's folder at the same paths. A job that is requeued or submitted
# again resumes from its last checkpoint, on any number of nodes.
#SBATCH --job-name=regraft
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" \
    -m regraft distill "$@"
