"""python -m bench.cluster faults|partitions|overload|isolation|memory|soak; see docs/cluster.md."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from support.processes import Launcher

from bench.cluster import faults, isolation, memory, overload, partitions, soak


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cluster", description=__doc__)
    parser.add_argument(
        "run", choices=["faults", "partitions", "overload", "isolation", "memory", "soak"]
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--requests", type=int, default=2000, help="in the fault run")
    parser.add_argument("--tokens", type=int, default=300, help="in the longest answer")
    parser.add_argument("--rounds", type=int, default=2, help="of each kind of partition")
    parser.add_argument("--minutes", type=float, default=20, help="of the soak")
    parser.add_argument("--logs", type=Path, help="a new folder that keeps the processes' logs")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if arguments.logs:
            arguments.logs.mkdir(parents=True)
        launcher = Launcher(arguments.logs or Path(scratch))
        stack.callback(lambda: [server.close() for server in launcher.servers])
        if arguments.run in ("overload", "isolation"):
            (overload if arguments.run == "overload" else isolation).run(launcher)
            return 0
        from support.checkpoints import random_model, save  # Importing torch takes seconds.

        model, seed = save(random_model(), Path(scratch, "model")), arguments.seed
        if arguments.run == "memory":
            memory.run(launcher, model)
            return 0
        if arguments.run == "soak":
            soak.run(launcher, model, arguments.minutes, seed)
            return 0
        if arguments.run == "faults":
            tally = faults.run(
                launcher, model, arguments.faults, arguments.requests, arguments.tokens, seed
            )
        else:
            tally = partitions.run(launcher, model, arguments.rounds, arguments.tokens, seed)
        print(tally)
        return 1 if tally.problems else 0


if __name__ == "__main__":
    sys.exit(main())
