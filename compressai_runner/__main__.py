"""python -m compressai_runner COMMAND"""

import sys

from compressai_runner.cli import main

if __name__ == "__main__":
    sys.exit(main())
