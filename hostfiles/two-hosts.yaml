# Save this as hvdlaunch.yaml, and `hvdlaunch train` needs no arguments.
version: 1
hosts: [a:2, b:2]
command: [train.py, --learning_rate, "{lr}", --train_files, "{data.train}"]
batch_size: 64
lr: 1e-4                # tuned for a batch of 64 on one GPU
lr_scaling: sqrt
data: {train: data/train.csv}
