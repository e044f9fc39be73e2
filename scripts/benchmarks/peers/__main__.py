"""Time the functions of one peer's module, a call for each line of JSON on standard input."""

import importlib
import json
import os
import sys
from functools import partial

from benchmarks.timing import time_job


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep the libraries' output out of the replies
    module = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}")
    for line in sys.stdin:
        function, arguments = json.loads(line)
        print(json.dumps(time_job(partial(getattr(module, function), **arguments))), file=replies, flush=True)


if __name__ == "__main__":
    main()
