"""The errors that a client gets, in OpenAI's shape."""

import sys
import traceback
from typing import Any

from tensorcast.utils.errors import TensorcastError

TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
MAX_MESSAGE_LENGTH = 1000  # a message may quote the request


class ApiError(Exception):
    """Ends a request with an HTTP status. `param` names the field that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    def to_json(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self)[:MAX_MESSAGE_LENGTH]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.status}}


def as_api_error(error: Exception) -> ApiError:
    """Return what the client is told of an error. One that was not foreseen is logged too."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TensorcastError):
        return ApiError(str(error))
    # The message is left out, since it may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"tensorcast: a request has failed with {type(error).__name__}:\n{frames}", file=sys.stderr, flush=True)
    return ApiError(f"the server has failed with {type(error).__name__}", status=500)
