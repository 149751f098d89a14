"""The check that a spec can be stored on the server and still be run from there."""

from fsengine.errors import SpecError
from fsengine.spec import Spec
from fsengine.spec.source import Source
from fsengine.spec.urls import is_redacted


def check_urls_are_storable(spec: Spec) -> None:
    """Raise SpecError if the JSON form of `spec` lacks a part of a source's URL."""
    stored = Source.model_validate(spec.plain().get("data", {}))
    if any(map(is_redacted, [*stored.paths, stored.database or ""])):
        raise SpecError(
            "Bad spec: data: the URL has a user name or an option that may be a secret, so it "
            "cannot be stored on the server. In data.database, write its value as ${NAME}. For "
            'HTTP, name a Secret block under `credentials` that holds {"params": {"KEY": "VALUE"}}'
        )
