"""The HTTP routes, and the bound on concurrent requests."""

import asyncio
from collections import Counter
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import generate_latest
from starlette.requests import ClientDisconnect

import segrun
from segrun.errors import OptionError, SegrunError
from segrun.options import OPTIONS, Regions, describe_unknown_option, format_value
from segrun.pipeline.pipeline import Pipeline
from segrun.segmenter import Segmenter
from segrun.serve.limits import OptionLimits
from segrun.serve.page import render_page
from segrun.serve.responses import check_response_options
from segrun.serve.schema import QUERY_OPTIONS, Problem, Record, ResponseOptions, create_query_model
from segrun.serve.statuses import CLIENT_CLOSED_REQUEST, STATUS_DESCRIPTIONS, create_error_response
from segrun.serve.upload import read_body
from segrun.serve.workers import SegmentTask, WorkerPool

PAGE_PATHS = ("/", "/docs")

_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _FILE_SCHEMA}, "required": ["file"]}
_JSON_SCHEMA = {
    "type": "object",
    "properties": {"image": {"type": "string", "contentEncoding": "base64"}},
    "required": ["image"],
    "additionalProperties": False,
}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
        "application/json": {"schema": _JSON_SCHEMA},
    },
}


def build_app(model: Segmenter, pool: WorkerPool, has_token: bool) -> FastAPI:
    """Return the application. `has_token` only affects the page and the OpenAPI description."""
    limits = pool.limits
    option_limits = OptionLimits.from_defaults(
        model.resolve_settings().inference, limits.max_imgsz, model.info.stride
    )
    query_model = create_query_model(option_limits)
    active_request_count = 0
    pool.metrics.active_requests.set_function(lambda: active_request_count)

    async def handle_error(_: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        if isinstance(error, RequestValidationError):
            error = _convert_validation_error(error, query_model)
        return create_error_response(error)

    def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
        if has_token:
            statuses += (401,)
        return {
            status: {"model": Problem, "description": STATUS_DESCRIPTIONS[status]}
            for status in sorted(statuses)
        }

    app = FastAPI(
        title="segserve",
        version=segrun.__version__,
        # FastAPI's own pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (SegrunError, RequestValidationError, ClientDisconnect), handle_error
        ),
    )

    @app.post(
        "/segment",
        name="segment",
        response_model=Record,
        response_description="The image's record, or its overlay.",
        responses={200: {"content": {"image/jpeg": {}}}} | describe_errors(400, 408, 413, 422, 503),
        openapi_extra={"requestBody": _REQUEST_BODY},
    )
    async def segment_image(
        request: Request,
        query: Annotated[query_model, Query()],  # type: ignore[valid-type]
    ) -> Response:
        """Segment one image file, sent as the body, a multipart file or {"image": "<base64>"}."""
        nonlocal active_request_count
        _reject_repeated_parameters(request)
        check_response_options(query)
        pipeline = _create_pipeline(model, query, option_limits)
        # This precedes reading the body, so that a rejected request takes no memory.
        if active_request_count >= limits.max_request_count:
            raise HTTPException(503, STATUS_DESCRIPTIONS[503], {"Retry-After": "1"})
        active_request_count += 1
        try:
            body = await read_body(request, limits)
            task = SegmentTask(body, request.headers.get("content-type", ""), pipeline, query)
            return await _run_task(task, pool, request)
        finally:
            active_request_count -= 1

    @app.get("/health", name="health", response_description="The model is loaded and warm.")
    async def get_health() -> dict[str, str]:
        """For probes. It needs no token, and does not wait in the queue."""
        return {"status": "ok"}

    @app.get("/model", response_description="A JSON object.", responses=describe_errors())
    async def describe_model() -> dict[str, object]:
        """The model's family, classes and image size, and the default of each option."""
        return {**model.info.describe(), "defaults": _describe_defaults(model)}

    @app.get("/metrics", response_description="Prometheus text.", responses=describe_errors())
    async def report_metrics() -> PlainTextResponse:
        """Counters and histograms since the server started."""
        text = generate_latest(pool.metrics.registry)
        return PlainTextResponse(text, media_type=_PROMETHEUS_MEDIA_TYPE)

    async def get_page() -> HTMLResponse:
        return render_page(app.openapi(), has_token)

    for path in PAGE_PATHS:
        app.add_api_route(path, get_page, include_in_schema=False)
    _complete_openapi(app.openapi(), has_token)
    return app


def _complete_openapi(openapi: dict[str, Any], has_token: bool) -> None:
    """Add, in place, what FastAPI cannot infer from the routes."""
    openapi["paths"]["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    if has_token:
        openapi["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        openapi["security"] = [{"token": []}]
        openapi["paths"]["/health"]["get"]["security"] = []


def _describe_defaults(model: Segmenter) -> dict[str, object]:
    """Return each option as it was given to the server or, if it was not, as it is resolved."""
    settings = model.resolve_settings()
    values = {**vars(settings.inference), **vars(settings.decoding), **model.defaults}
    values["imgsz"] = settings.inference.imgsz  # A given size may have been rounded.
    regions = settings.inference.regions or Regions()  # Some may be from a file.
    values["roi"] = regions.roi
    values["ignore"] = regions.ignore or None
    values["zones"] = dict(regions.zones) or None
    return {name: format_value(values[name]) for name in QUERY_OPTIONS}


def _reject_repeated_parameters(request: Request) -> None:
    counts = Counter(name for name, _ in request.query_params.multi_items())
    for name, count in counts.items():
        if count > 1 and not (name in OPTIONS and OPTIONS[name].is_repeatable):
            raise OptionError(f"{name} is given {count} times. Separate its values with commas.")


def _create_pipeline(model: Segmenter, query: ResponseOptions, limits: OptionLimits) -> Pipeline:
    options = {name: getattr(query, name) for name in QUERY_OPTIONS}
    if options["imgsz"] is not None:
        limits.check_imgsz(options["imgsz"])
    limits.check_region_size(options["roi"], options["ignore"], options["zones"])
    pipeline = model.create_pipeline(**options)
    limits.check_thresholds(pipeline.settings.inference)
    return pipeline


async def _run_task(task: SegmentTask, pool: WorkerPool, request: Request) -> Response:
    """Wait for the response. If the client disconnects first, remove the task from the queue."""
    pool.submit(task)
    # After the body, the only remaining message is the disconnection.
    disconnection = asyncio.ensure_future(request.receive())
    disconnection.add_done_callback(lambda _: pool.cancel(task))
    response = asyncio.wrap_future(task.response)
    try:
        await asyncio.wait([response])
    finally:
        disconnection.cancel()
    if response.cancelled():
        return Response(status_code=CLIENT_CLOSED_REQUEST)
    return response.result()


def _convert_validation_error(
    error: RequestValidationError, query_model: type[ResponseOptions]
) -> OptionError:
    first_error = error.errors()[0]
    name = first_error["loc"][-1]
    if first_error["type"] == "extra_forbidden":
        return OptionError(describe_unknown_option(name, query_model.model_fields))
    return OptionError(f"{name}: {first_error['msg']}.")
