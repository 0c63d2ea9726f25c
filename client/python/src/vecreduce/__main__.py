import sys

from vecreduce.cli.main import main

sys.exit(main())
