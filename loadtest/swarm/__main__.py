"""Locust, with loadtest's packages imported before the working directory can shadow them."""

from locust.main import main

main()  # type: ignore[no-untyped-call]
