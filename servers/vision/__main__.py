import sys

from servers.vision.cli import main

sys.exit(main(sys.argv[1:]))
