"""``python -m clbridge``."""

import sys

from clbridge.cli import main

if __name__ == "__main__":
    sys.exit(main())
