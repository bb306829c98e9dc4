"""The FastAPI application: routes that pass validated requests to the worker pool, and the error responses."""

import logging
import reprlib
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError

from lfm_spark.errors import InputError, LFMError, UnknownItemError
from lfm_spark.serving.http.guard import RequestGuard
from lfm_spark.serving.http.pool import Handler, WorkerPool
from lfm_spark.serving.http.schemas import (
    UNION_TAG_PREFIX,
    ErrorBody,
    Health,
    RecommendationBody,
    RecommendationQuery,
    Recommendations,
    SimilarItems,
    SimilarQuery,
)
from lfm_spark.serving.http.service import ModelService

log = logging.getLogger("lfm")

QueryT = TypeVar("QueryT", bound=BaseModel)

_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}}


def _create_error_response(status_code: int, detail: str) -> Response:
    """Escape the lone surrogates that JSON can carry into `detail`, since UTF-8 cannot encode them."""
    return JSONResponse({"detail": detail.encode(errors="backslashreplace").decode()}, status_code)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        return _create_error_response(415, "Send the body as JSON, with the header `Content-Type: application/json`.")
    first = error.errors()[0]
    source, *path = (str(part) for part in first["loc"] if not str(part).startswith(UNION_TAG_PREFIX))
    name = ".".join(path)
    if first["type"] == "json_invalid":
        return _create_error_response(400, f"The body is not valid JSON: {first['ctx']['error']} at offset {name}.")
    if first["type"] == "extra_forbidden":
        return _create_error_response(422, f"The {source} has the unknown parameter {reprlib.repr(name)}. See /docs.")
    return _create_error_response(422, f"{name or source}: {first['msg']}.")


async def _handle_worker_error(request: Request, error: LFMError) -> Response:
    if isinstance(error, InputError):
        return _create_error_response(404 if isinstance(error, UnknownItemError) else 422, str(error))
    log.error(f"{request.method} {request.url.path} failed: {error}")
    return _create_error_response(500, "The request failed. The server's log has the cause.")


def _parse_query(request: Request, schema: type[QueryT]) -> QueryT:
    """Validate a GET request. FastAPI's `Query` doubles its CPU time, and ignores a body and a repeated parameter."""
    if int(request.headers.get("content-length", 0)) or "transfer-encoding" in request.headers:
        raise InputError("A GET request cannot have a body. Use query parameters, or POST.")
    parameters: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name in ("shelf", "match"):
            parameters.setdefault(name, []).append(value)
        elif name in parameters:
            raise InputError(f"The query repeats the parameter {reprlib.repr(name)}. Give it once.")
        else:
            parameters[name] = value
    try:
        return schema.model_validate(parameters)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestValidationError([first | {"loc": ("query", *first["loc"])}]) from None


def _describe_query(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a route that calls `_parse_query`."""
    parameters = [
        {"name": name, "in": "query", "required": schema.model_fields[name].is_required(), "schema": field}
        | {"description": field["description"]}
        for name, field in schema.model_json_schema()["properties"].items()
    ]
    return {"parameters": parameters}


def create_app(pool: WorkerPool, token: bytes | None) -> FastAPI:
    """Return the application. With a `token`, only the health and OpenAPI pages are public."""
    app = FastAPI(
        title="lfm serve",
        description="Ids are strings or numbers in requests, and always strings in responses.",
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RequestValidationError: _handle_validation_error, LFMError: _handle_worker_error},
    )
    app.add_middleware(RequestGuard, token=token, public_paths=_PUBLIC_PATHS)
    security = [Depends(HTTPBearer(auto_error=False))] if token else []  # for the OpenAPI page; the guard enforces it
    options: dict[str, Any] = {"dependencies": security, "responses": _ERROR_RESPONSES}

    async def call_worker(handler: Handler, parameters: BaseModel) -> Response:
        return Response(await pool.submit_request(handler, vars(parameters)), media_type="application/json")

    @app.get(
        "/recommendations",
        response_model=Recommendations,
        openapi_extra=_describe_query(RecommendationQuery),
        **options,
    )
    async def get_recommendations(request: Request) -> Response:
        """Rank for a user's stored history."""
        return await call_worker(ModelService.recommend_items, _parse_query(request, RecommendationQuery))

    @app.post("/recommendations", response_model=Recommendations, **options)
    async def post_recommendations(request: Request, body: RecommendationBody) -> Response:
        """Rank with a history, a basket, candidates or exclusions."""
        if request.query_params:
            raise InputError("A POST request cannot have query parameters. Move them to the body.")
        return await call_worker(ModelService.recommend_items, body)

    @app.get("/similar", response_model=SimilarItems, openapi_extra=_describe_query(SimilarQuery), **options)
    async def get_similar_items(request: Request) -> Response:
        """List an item's neighbors. An unknown item gets 404."""
        return await call_worker(ModelService.find_similar_items, _parse_query(request, SimilarQuery))

    @app.get("/health")
    async def get_health() -> Health:
        """Describe the model in use. The status is 200 after a failed reload too, since requests are still answered."""
        return Health(**pool.status._asdict(), reload_failed=pool.reload_error is not None)

    return app
