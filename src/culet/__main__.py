"""`python -m culet` is the `culet` command."""

import sys

from culet.cli.main import main

sys.exit(main())
