"""Print this rank's arguments and environment as bytes, whatever the locale."""

import json
import os
import sys

print(
    json.dumps(
        {
            "arguments": [os.fsencode(word).hex() for word in sys.argv[1:]],
            "env": {name.decode(): value.decode("latin-1") for name, value in os.environb.items()},
            "cwd": os.getcwdb().decode("latin-1"),
            "python": sys.executable,
            "input": sys.stdin.read(),
        }
    )
)
