"""An image posted as a form, priced by the 1,000 images. Change the route to yours.

locust -f scenarios/upload.py --host http://127.0.0.1:8000 --images photos/ --rate 5,10,20
"""

from loadtest.swarm import ServiceUser


class Upload(ServiceUser):
    defaults = {"images-per-request": 1}

    def visit(self) -> None:
        self.request("POST", "/upload", files=[("file", file) for file in self.image_files()])
