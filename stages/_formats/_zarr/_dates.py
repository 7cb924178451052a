"""The versions of a web server's files that have no strong ETag. TensorStore gives no other header."""

import base64
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import OpenerDirector, Request

from .._stamps import Stamp

_PAUSES = (0.5, 2, None)
_TIMEOUT = 60


def dated(opener: OpenerDirector, spec: Mapping[str, Any], key: str) -> Stamp | None:
    """None if the server tells nothing. `spec` is that of TensorStore's driver."""
    parts = urlsplit(spec["base_url"])
    user, _, host = parts.netloc.rpartition("@")
    path = parts.path + quote(spec.get("path", "") + key)
    request = Request(parts._replace(netloc=host, path=path).geturl(), method="HEAD")
    basic = [f"Authorization: Basic {base64.b64encode(unquote(user).encode()).decode()}"] * bool(user)
    for line in (*basic, *spec.get("headers", ())):
        name, _, value = line.partition(":")
        request.add_unredirected_header(name, value.strip())
    if (headers := _headers(opener, request)) is None:
        return Stamp(f"{key} is absent")
    try:
        modified = parsedate_to_datetime(headers["Last-Modified"]).timestamp()
    except ValueError:
        return None
    mark = f"{key} {modified} {headers['Content-Length']} {headers['ETag']}"
    now = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
    return Stamp(mark, min(1, modified + 1 - now))


def _headers(opener: OpenerDirector, request: Request) -> Any:
    for pause in _PAUSES:
        try:
            with opener.open(request, timeout=_TIMEOUT) as response:
                return response.headers
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError):
                error.close()
                if error.code == HTTPStatus.NOT_FOUND:
                    return None
            if pause is None:
                raise OSError(str(error)) from None
            time.sleep(pause)
    return None
