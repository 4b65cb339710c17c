"""Prints the tables of docs/benchmarks.md and draws accuracy against time. Run it alone."""

import argparse
import platform
from pathlib import Path

import speed_floor
import torch

from unrolled_vamp.cli.options import plot_path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="for the floor table; the peers run on the CPU")
parser.add_argument("--only", choices=["floor", "peers"])
parser.add_argument("--lista-steps", type=int, default=1000)
parser.add_argument("--plot", type=Path)
arguments = parser.parse_args()
plot = plot_path(arguments.plot, "accuracy-against-time")

print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads\n")
if arguments.only != "peers":
    speed_floor.report(torch.device(arguments.device))
if arguments.only != "floor":
    import speed_peers

    speed_peers.report(plot, arguments.lista_steps)
    print(f"Wrote {plot}")
