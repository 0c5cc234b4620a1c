import sys

from vabs_fast.cli.main import main

sys.exit(main())
