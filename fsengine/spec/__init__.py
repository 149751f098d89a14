"""The spec: one description of a selection, the same in YAML, Python and a deployment.

Prefect stores the JSON schema of these models as a deployment's parameter schema. It includes
their class names, class docstrings and field descriptions.
"""

from fsengine.spec.model import Spec

__all__ = ["Spec"]
