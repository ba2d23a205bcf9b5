import os
from pathlib import Path

import pytest

from hvdlaunch.host.agent.sharding import write_shards
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.shared.protocol.questions import ManifestToShard, ShardFile, WriteShards


@pytest.fixture
def cut(tmp_path):
    """Shard files on 3 ranks. Returns each file's shards, and leaves `reports` and `paths`."""

    def cut(files, training=True, folder="data", read=True, ranks=3, **stated):
        run, manifests = RunPaths(f"{tmp_path}/run"), []
        for number, (name, content) in enumerate(files.items()):
            path = tmp_path / folder / name
            if content is not None:
                os.makedirs(path.parent, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
            targets = [
                ShardFile(n, run.shard_folder(f"m{number}", n), run.shard(f"m{number}", n, name))
                for n in range(ranks)
            ]
            manifests.append(ManifestToShard(name, str(path), training, targets, **stated))
        cut.reports = write_shards(WriteShards(ranks, manifests))
        cut.paths = [[Path(shard.path) for shard in each.shards] for each in manifests]
        found = [[path.read_bytes().decode() for path in own] for own in cut.paths if read]
        return found[0] if len(found) == 1 else found

    return cut
