# Hosts that differ. A host's own settings win over `defaults`.
#   hvdlaunch train --config hostfiles/mixed-cluster.yaml train.py
version: 1
defaults:
  workdir: ~/project
  activate: module load cuda          # runs in a bash login shell
  env: {NCCL_DEBUG: WARN}
hosts:
  - gpu[01-02]                        # one rank for each GPU found
  - name: lab
    gpus: [2, 3]                      # as nvidia-smi numbers them
    user: ml
    port: 2222
    key: ~/.ssh/lab
    python: /opt/tf/bin/python
    interface: ens5
  - name: old
    ranks: 1
    env: {NCCL_IB_DISABLE: 1}
