"""`python -m symfx`, which is the `symfx` command."""

import sys

from symfx.cli import main

if __name__ == "__main__":
    sys.exit(main())
