"""`python -m mtflms` is the `mtflms` command."""

import sys

from mtflms.cli.main import main

sys.exit(main())
