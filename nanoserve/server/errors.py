"""A refusal or a failure, in the form that OpenAI's clients expect."""

from nanoserve.support.checks import brief


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def unsupported(name: str, within: str | None = None, fix: str = "leave it out") -> ApiError:
    field = brief(name) + (f" in {within}" if within else "")
    message = f"the field {field} is not supported; {fix}"
    return ApiError(400, message, code="unsupported_parameter", param=within or name)
