"""The `prefect.collections` entry point. Every server and worker imports it: keep imports lazy."""

from typing import Any

from prefect.blocks.core import Block
from pydantic import ConfigDict, Field, field_validator

lazy from fsengine.spec import Spec
lazy from fsengine_flows.portability import check_urls_are_storable


class SelectionSpec(Block):
    """A named fsengine spec, which flows and deployments accept instead of a spec.

    Example:
        ```python
        from fsengine_flows import SelectionSpec, select_features

        selection = select_features(SelectionSpec.load("BLOCK_NAME"))
        ```
    """

    model_config = ConfigDict(hide_input_in_errors=True)  # the input may hold a password

    _block_type_name = "fsengine Spec"
    _block_type_slug = "fsengine-spec"

    spec: dict[str, Any] = Field(description="The keys of a spec file, with absolute paths.")

    @field_validator("spec", mode="before")
    @classmethod
    def _validate_spec(cls, value: Any) -> Any:
        spec = Spec.parse(value)
        check_urls_are_storable(spec)
        return value if isinstance(value, dict) else spec.plain()
