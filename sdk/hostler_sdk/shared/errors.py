"""The one error type that crosses process and protocol borders."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hostler_sdk.v1.manager_pb2 import LoadReport


class Statuses(NamedTuple):
    http: int
    grpc: str


STATUSES = {
    "invalid_request": Statuses(400, "INVALID_ARGUMENT"),
    "context_length_exceeded": Statuses(400, "INVALID_ARGUMENT"),
    "unsupported": Statuses(400, "INVALID_ARGUMENT"),
    "unauthenticated": Statuses(401, "UNAUTHENTICATED"),
    "forbidden": Statuses(403, "PERMISSION_DENIED"),
    "model_not_found": Statuses(404, "NOT_FOUND"),
    "response_not_found": Statuses(404, "NOT_FOUND"),
    "request_too_large": Statuses(413, "RESOURCE_EXHAUSTED"),
    "model_invalid": Statuses(422, "FAILED_PRECONDITION"),
    "overloaded": Statuses(429, "RESOURCE_EXHAUSTED"),
    "internal": Statuses(500, "INTERNAL"),
    "invalid_answer": Statuses(502, "ABORTED"),
    "backend_failed": Statuses(502, "UNAVAILABLE"),
    "model_load_failed": Statuses(503, "UNAVAILABLE"),
    "shutting_down": Statuses(503, "UNAVAILABLE"),
}


class HostlerError(Exception):
    """A failure that a user can read. `code` is among those at `Failure` in backend.proto."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        param: str = "",
        retry_after: int = 0,
        report: LoadReport | None = None,
        needed_context: int = 0,
    ) -> None:
        super().__init__(message)
        self.code = code if code in STATUSES else "internal"
        self.message = message
        self.param = param
        self.retry_after = retry_after
        self.report = report
        self.needed_context = needed_context


class LoadError(HostlerError):
    """Raised by an engine that cannot load its model. Name the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__("model_load_failed", message)
