"""Falls back to Prefect's ephemeral server when no API URL is configured."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect import settings
from prefect.context import FlowRunContext


def is_server_configured() -> bool:
    return bool(settings.get_current_settings().api.url)


@contextmanager
def ensure_server() -> Iterator[None]:
    if is_server_configured() or FlowRunContext.get():
        yield
        return
    with settings.temporary_settings(
        {
            settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True,
            # The first start migrates the database, which can exceed the default timeout of 20 s.
            settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: 600,
            settings.PREFECT_SERVER_ANALYTICS_ENABLED: False,
        }
    ):
        yield
