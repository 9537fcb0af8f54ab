"""python -m compressai_runner.train, which is also the form that torchrun starts."""

import sys

from compressai_runner.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
