#!/bin/bash
#SBATCH --open-mode=append
#SBATCH --job-name=hvdlaunch
#SBATCH --nodes=2
#SBATCH --time=5
#SBATCH --requeue

cd /tmp/project || exit
exec /opt/venv/bin/hvdlaunch train --seed 1 --max-restarts 1 -- \
    true
