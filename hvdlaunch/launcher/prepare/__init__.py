"""What precedes an attempt: the survey of the hosts, `--sync`, shards and a preset's files."""
