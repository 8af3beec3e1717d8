"""HostlerError to and from a gRPC status with typed details."""

from typing import Any, NoReturn
from urllib.parse import quote

import grpc
from google.rpc import status_pb2

from hostler_sdk.shared.errors import STATUSES, HostlerError
from hostler_sdk.v1.backend_pb2 import Failure
from hostler_sdk.v1.manager_pb2 import LoadReport

_DETAILS_KEY = "grpc-status-details-bin"
# Clients turn trailers over 8 KB into RESOURCE_EXHAUSTED, which would lose the whole error.
_MAX_TRAILER_BYTES = 7400
_CODES_WITHOUT_DETAILS = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid_request",
    grpc.StatusCode.UNIMPLEMENTED: "unsupported",
    grpc.StatusCode.UNAVAILABLE: "backend_failed",
}


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: HostlerError) -> NoReturn:
    code = grpc.StatusCode[STATUSES[error.code].grpc]
    limit = 4096
    while True:
        status = _status(error, code, limit)
        details = status.SerializeToString()
        # The message travels percent-encoded, and the details in base 64.
        on_the_wire = len(quote(status.message, safe=" :,\"'()=/")) + len(details) * 4 // 3
        if on_the_wire <= _MAX_TRAILER_BYTES:
            await context.abort(code, status.message, ((_DETAILS_KEY, details),))
        limit = limit * 3 // 4


def _status(error: HostlerError, code: grpc.StatusCode, limit: int) -> Any:
    """The error, with a message of at most `limit` characters and its report cut in proportion."""
    status = status_pb2.Status(code=code.value[0], message=_shorten(error.message, limit))
    failure = Failure(
        code=error.code,
        param=error.param[:200],
        retry_after_seconds=error.retry_after,
        needed_context=error.needed_context,
    )
    status.details.add().Pack(failure)
    if error.report is not None and limit > 0:
        report = LoadReport()
        report.CopyFrom(error.report)
        report.warnings[:] = [
            _shorten(text, limit // 4) for text in report.warnings[: limit // 200]
        ]
        for attempt in report.attempts:
            attempt.reason = _shorten(attempt.reason, limit // 2)
            attempt.stderr_tail = attempt.stderr_tail[-(limit // 2 + 1) :]
        status.details.add().Pack(report)
    return status


def _shorten(text: str, limit: int) -> str:
    text = text.encode(errors="replace").decode()
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} … {text[len(text) - half :]}"


def error_from(rpc_error: Any) -> HostlerError:
    """Takes the error of a call, blocking or not."""
    failure = Failure(code=_CODES_WITHOUT_DETAILS.get(rpc_error.code(), "internal"))
    report = None
    for detail in details_of(rpc_error):
        if detail.Is(Failure.DESCRIPTOR):
            detail.Unpack(failure)
        elif detail.Is(LoadReport.DESCRIPTOR):
            detail.Unpack(report := LoadReport())
    message = rpc_error.details() or rpc_error.code().name
    return HostlerError(
        failure.code,
        message,
        param=failure.param,
        retry_after=failure.retry_after_seconds,
        report=report,
        needed_context=failure.needed_context,
    )


def details_of(rpc_error: Any) -> list[Any]:
    packed = (value for key, value in rpc_error.trailing_metadata() or () if key == _DETAILS_KEY)
    return [detail for value in packed for detail in status_pb2.Status.FromString(value).details]
