import sys

from vitrify.tools.cli import main

sys.exit(main())
