"""`python -m tensorcast`, which is how torchrun starts the command line."""

import sys

from tensorcast.cli import main

if __name__ == "__main__":
    sys.exit(main())
