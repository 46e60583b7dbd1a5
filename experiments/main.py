"""Runs a benchmark, as `erdfr run` does: python experiments/main.py --flagfile=cub200.flags"""

import sys

from erdfr_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
