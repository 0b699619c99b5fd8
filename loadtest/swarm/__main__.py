"""Locust, with loadtest's packages imported before the working directory can shadow them."""

import gc

from locust.main import main

gc.freeze()
gc.enable()  # `loadtest run` turned it off
main()  # type: ignore[no-untyped-call]
