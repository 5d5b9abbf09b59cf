"""A refusal or a failure, in the form that OpenAI's clients expect."""

from collections.abc import Iterator
from contextlib import contextmanager

from nanoserve.asynchronous.driver import BacklogError, CancelledJobError, JobEndedError
from nanoserve.support.checks import brief


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: "ApiError | JobEndedError") -> "ApiError":
        if isinstance(error, ApiError):
            return error
        return cls({BacklogError: 408, CancelledJobError: 499}.get(type(error), 503), str(error))


def unsupported(name: str, within: str | None = None, fix: str = "leave it out") -> ApiError:
    field = brief(name) + (f" in {within}" if within else "")
    message = f"the field {field} is not supported; {fix}"
    return ApiError(400, message, code="unsupported_parameter", param=within or name)


def failed_completion(cause: str) -> ApiError:
    """Clients retry after a 500, which is of no use if their own form is the cause."""
    if cause.startswith("the structured output"):
        return ApiError(400, cause, code="invalid_request")
    return ApiError(500, cause, code="server_error")


@contextmanager
def refusing() -> Iterator[None]:
    """Turns the errors that checks of input raise into a 400."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None
