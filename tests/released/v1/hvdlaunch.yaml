version: 1
hosts:
  - {name: localhost, ranks: 2}
defaults:
  env: {HOROVOD_FUSION_THRESHOLD: 0}
command: train.py
device: cpu
batch_size: 4
lr: 0.01
lr_scaling: sqrt
warmup_epochs: 2
seed: 5
