"""Locust, with loadtest's packages imported before the working directory can shadow them."""

import sys

from locust.main import main

sys.argv[0] = "loadtest run"
main()  # type: ignore[no-untyped-call]
