#!/bin/bash
# One Open MPI world, for a script that uses mpi4py beside Horovod. See `hvdlaunch setup --mpi`.
#
#   sbatch mpi.sh train.py
#
#SBATCH --nodes=2
#SBATCH --ntasks=3
#SBATCH --time=12:00:00
#SBATCH --open-mode=append

exec hvdlaunch train --controller mpi "$@"
