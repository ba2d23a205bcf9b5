"""A stand-in for nvidia-smi, which is the only thing that the tests fake.

It answers from a JSON file beside it. The formats follow NVIDIA's documentation and users'
reports; they have not been compared with a real card.
"""

import json
import sys
import time
from pathlib import Path


def uuid(index, host=0):
    return f"GPU-{index + 1:08x}-{host:04x}-4000-8000-000000000000"


def install(folder, count=0, host=0, **state):
    """Put an nvidia-smi into `folder`. `busy` lists the GPUs on which someone computes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvidia-smi.json").write_text(json.dumps({"count": count, "host": host, **state}))
    (folder / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n" + Path(__file__).read_text())
    (folder / "nvidia-smi").chmod(0o755)
    return folder


def main(arguments):
    state = json.loads(Path(sys.argv[0] + ".json").read_text())
    time.sleep(state.get("hang", 0))
    if "fails" in state:
        status, words = state["fails"]
        print(words)
        return status
    gpus = [
        {
            "index": index,
            "uuid": uuid(index, state["host"]),
            "name": state.get("name", "NVIDIA A100-SXM4-40GB"),
            "memory.total": 40960,
        }
        for index in range(state["count"])
    ]
    if not gpus:
        print("No devices were found")
        return 6
    query, _, fields = arguments[0].partition("=")
    assert arguments[1:] == ["--format=csv,noheader,nounits"]
    rows = gpus
    if query == "--query-compute-apps":
        rows = [
            {
                "gpu_uuid": gpus[i]["uuid"],
                "pid": 4000 + i,
                "process_name": "python",
                "used_memory": 900,
            }
            for i in state.get("busy", [])
        ]
    for row in rows:
        for field in set(fields.split(",")) - row.keys():
            print(f'Field "{field}" is not a valid field to query.')
            return 2
        print(", ".join(str(row[field]) for field in fields.split(",")))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
