"""`python -m raydata_feed` is the command `raydata-feed`."""

import sys

from raydata_feed.cli.main import main

sys.exit(main())
