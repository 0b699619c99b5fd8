"""The HTTP routes."""

import onnxruntime
from aiohttp import web
from aiohttp.typedefs import Handler

from servers.adapters.onnx import SERVER_NAME
from servers.serving import fixed_page, metrics_page
from servers.vision import cache
from servers.vision.formats import MAX_BODY_BYTES
from servers.vision.service import Refusal, Service


def make_app(service: Service) -> web.Application:
    model = service.model

    async def infer(request: web.Request) -> web.Response:
        headers, body = await service.infer(request.headers, await _read(request))
        return web.Response(body=body, headers=headers)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the model's name, gives every error as JSON, and counts inference requests."""
        try:
            if (name := request.match_info.get("model", model.name)) != model.name:
                raise Refusal(404, f"there is no model {name!r}; this server has {model.name!r}")
            reply = await handler(request)
        except Refusal as refusal:
            reply = web.json_response({"error": str(refusal)}, status=refusal.status)
        except web.HTTPClientError as error:
            reply = web.json_response({"error": error.reason}, status=error.status)
        if request.match_info.handler is infer:
            service.metrics.requests.labels(reply.status).inc()
        return reply

    about = {
        "name": SERVER_NAME,
        "version": onnxruntime.__version__,
        "extensions": ["binary_tensor_data"],
        "parameters": {
            "provider": model.provider,
            "precision": model.precision,
            "resolution": model.recipe.resolution,
            "preprocess": str(model.recipe).replace(",", ", "),  # so that a page can wrap it
            "max_batch": model.max_batch,
            "threads": model.threads,
            **model.calibration,
            "cache_was_full": not cache.misses,
        },
    }
    index = [{"name": model.name, "state": "READY", "source": service.options.model}]
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
    app.add_routes(
        [
            web.post("/v2/models/{model}/infer", infer),
            web.get("/v2", fixed_page(about)),
            web.get("/v2/health/live", fixed_page({"live": True})),
            web.get("/v2/health/ready", fixed_page({"ready": True})),
            web.get("/v2/models/{model}", fixed_page(service.metadata())),
            web.get("/v2/models/{model}/ready", fixed_page({"name": model.name, "ready": True})),
            web.post("/v2/repository/index", fixed_page(index)),
            web.get("/metrics", metrics_page(service.metrics.registry)),
        ]
    )
    return app


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(413, f"the request is over {MAX_BODY_BYTES >> 20} MiB") from None
    except web.RequestPayloadError:
        raise Refusal(400, "the request's body is cut short or wrongly compressed") from None
