"""`python -m tests.soak`: mix every kind of wait for a while, and check that nothing goes amiss."""

import argparse
import importlib

from tests.soak.rounds import WORKLOADS
from tests.soak.supervisor import soak

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seconds", type=float, default=30, help="how long to run (default 30)")
parser.add_argument("--parallelism", type=int, default=4, help="carriers (default 4)")
parser.add_argument("--seed", type=int, default=0, help="fixes each round's choices (default 0)")
parser.add_argument(
    "--patience", type=float, default=30, help="seconds until a round counts as hung (default 30)"
)
parser.add_argument(
    "--libraries", action="store_true", help="call C libraries instead; needs NumPy and lxml"
)
parser.add_argument("--only", nargs="+", metavar="NAME", help="run just these workloads")
options = parser.parse_args()
# Importing a module registers its workloads.
importlib.import_module(f"tests.soak.{'libraries' if options.libraries else 'workloads'}")
importlib.import_module("tests.soak.finalizers")
if not set(options.only or ()) <= set(WORKLOADS):
    parser.error(f"--only takes these workloads: {', '.join(WORKLOADS)}")
for name in ("seconds", "parallelism", "patience"):
    if not 0 < getattr(options, name) < float("inf"):
        parser.error(f"--{name} must be a positive number")

chosen = {name: WORKLOADS[name] for name in options.only or WORKLOADS}
soak(chosen, options.seconds, options.parallelism, options.seed, options.patience)
