"""Makes `python -m orthostrat` the `orthostrat` command."""

import sys

from orthostrat._cli import main

if __name__ == "__main__":
    sys.exit(main())
