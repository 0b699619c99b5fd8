"""Our form and panel on Locust's web page."""
