"""Options for the clients of remote storage: retries, timeouts, proxies and the S3 region."""

import asyncio
import os
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import fsspec
lazy import aiohttp

MAX_RETRIES = 4
MAX_RETRY_DELAY_SECONDS = 300  # a longer Retry-After is left to the flow's own retries
IDLE_TIMEOUT_SECONDS = 120  # between two packets; a download's total duration is unlimited
_DELTA_OPTION_NAMES = frozendict(
    key="aws_access_key_id",
    secret="aws_secret_access_key",
    region_name="aws_region",
    anon="aws_skip_signature",
)


def add_client_options(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return fsspec `options` with defaults for the protocol of `url`, or the last of a chain."""
    protocol = url.rpartition("::")[2].partition("://")[0]
    own_options = options.get(protocol, {}) if "::" in url else options
    configured = fsspec.config.conf.get(protocol, {}) | own_options
    if protocol in ("http", "https"):
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=IDLE_TIMEOUT_SECONDS)
        defaults = {"timeout": timeout, "trust_env": True, "middlewares": (_retry_request,)}
    elif protocol in ("s3", "s3a") and "region_name" not in configured.get("config_kwargs", {}):
        # The AWS CLI and deltalake read AWS_REGION, but botocore reads only AWS_DEFAULT_REGION.
        defaults = {"region_name": region} if (region := os.environ.get("AWS_REGION")) else {}
    else:
        return options
    own_options = own_options | {"client_kwargs": defaults | configured.get("client_kwargs", {})}
    return options | {protocol: own_options} if "::" in url else own_options


async def _retry_request(request: Any, send: Any) -> Any:
    """An aiohttp middleware for 429 and 5xx, which fsspec does not retry in a download."""
    for attempt in range(MAX_RETRIES):
        response = await send(request)
        delay = _parse_retry_after(response.headers.get("Retry-After", ""), 2**attempt)
        is_transient = response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500
        if not is_transient or request.method != "GET" or delay > MAX_RETRY_DELAY_SECONDS:
            return response
        response.close()
        await asyncio.sleep(delay)
    return await send(request)


def _parse_retry_after(header: str, default: float) -> float:
    """Return the delay in seconds. RFC 9110 allows a number of seconds or a date."""
    with suppress(ValueError):
        if header.isdigit():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    return default


def get_delta_options(filesystem: Any) -> dict[str, str]:
    """Translate an fsspec file system's options, so that deltalake connects in the same way."""
    options = dict(filesystem.storage_options)
    options |= options.get("config_kwargs", {}) | options.get("client_kwargs", {})
    scheme = str(options.get("endpoint_url") or "https:").partition(":")[0]
    options["proxy_url"] = (options.get("proxies") or {}).get(scheme)
    options["allow_http"] = scheme == "http" or None
    return {
        _DELTA_OPTION_NAMES.get(name, name): str(value).lower() if value is True else str(value)
        for name, value in options.items()
        if isinstance(value, str) or value is True
    }
