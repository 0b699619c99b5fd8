"""One run: its set-up, its stage loop and the server's health. It knows no Locust or gevent."""
