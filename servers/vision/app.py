"""The HTTP routes."""

from typing import Any

import msgspec
import onnxruntime
from aiohttp import web
from aiohttp.typedefs import Handler

from servers.adapters.onnx import SERVER_NAME
from servers.serving import metrics_page
from servers.vision import cache
from servers.vision.formats import MAX_BODY_BYTES
from servers.vision.service import Refusal, Service


def make_app(service: Service) -> web.Application:
    model = service.model

    def fixed(document: Any) -> Handler:
        async def answer(request: web.Request) -> web.Response:
            check_model(request)
            return _json(document)

        return answer

    def check_model(request: web.Request) -> None:
        if (name := request.match_info.get("model", model.name)) != model.name:
            raise Refusal(404, f"there is no model {name!r}; this server has {model.name!r}")

    async def infer(request: web.Request) -> web.Response:
        try:
            check_model(request)
            headers, body = await service.infer(request.headers, await _read(request))
        except Refusal as refusal:
            service.metrics.requests.labels(refusal.status).inc()
            raise
        service.metrics.requests.labels(200).inc()
        return web.Response(body=body, headers=headers)

    async def metrics(request: web.Request) -> web.Response:
        return metrics_page(service.metrics.registry)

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
            **({"calibration": model.calibration} if model.calibration else {}),
            **({"calibrated_on": " ".join(model.calibrated_on)} if model.calibration else {}),
            "cache_was_full": not cache.misses,
        },
    }
    index = [{"name": model.name, "state": "READY", "source": service.options.model}]
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
    app.add_routes(
        [
            web.post("/v2/models/{model}/infer", infer),
            web.get("/v2", fixed(about)),
            web.get("/v2/health/live", fixed({"live": True})),
            web.get("/v2/health/ready", fixed({"ready": True})),
            web.get("/v2/models/{model}", fixed(service.metadata())),
            web.get("/v2/models/{model}/ready", fixed({"name": model.name, "ready": True})),
            web.post("/v2/repository/index", fixed(index)),
            web.get("/metrics", metrics),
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


def _json(document: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(document)
    return web.Response(body=body, status=status, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return _json({"error": str(refusal)}, refusal.status)
    except web.HTTPClientError as error:
        return _json({"error": error.reason}, error.status)
