#!/bin/bash
# One rank for each GPU of two nodes. hvdlaunch needs no srun, no hosts and no --signal: it stops
# ahead of the time limit, saves a checkpoint and requeues the job.
#
#   sbatch gpus.sh train.py --epochs 30
#
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-gpu=2
#SBATCH --time=12:00:00
#SBATCH --open-mode=append

exec hvdlaunch train "$@"
