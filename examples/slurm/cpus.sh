#!/bin/bash
# Without GPUs there is one rank for each task.
#
#   sbatch cpus.sh train.py
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=12:00:00
#SBATCH --open-mode=append

exec hvdlaunch train "$@"
