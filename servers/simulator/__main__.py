import sys

from servers.simulator.cli import main

sys.exit(main(sys.argv[1:]))
