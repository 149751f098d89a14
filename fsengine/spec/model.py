"""The top-level model of the spec, with the checks that span its sections."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
    field_validator,
    model_validator,
)
lazy from sklearn.base import is_classifier, is_regressor

from fsengine.errors import SpecError, format_errors
from fsengine.spec import methods
from fsengine.spec.base import Label, SpecModel
from fsengine.spec.gate import Gate
from fsengine.spec.python_objects import describe_object
from fsengine.spec.sections import (
    Assess,
    Bins,
    Budget,
    Columns,
    Confirm,
    Expectation,
    Runner,
    Screen,
    Size,
)
from fsengine.spec.source import Location, Source, make_absolute, resolve_source_paths
from fsengine.spec.validation import CrossValidation, Model, Scoring
from fsengine.spec.yaml_file import read_yaml

# These roles determine which rows there are, so every method supports them.
_UNIVERSAL_ROLES = frozenset({"split", "frequency"})
# pydantic appends these to an error's location when a value matches no member of `Label`.
_LABEL_TYPE_NAMES = ("str", "int", "float")
_CONFLICTING_SOURCE_KEYS = frozendict(
    path=("database", "table", "query"),
    database=("path",),
    table=("path", "query"),
    query=("path", "table"),
)
MAX_ERROR_LENGTH = 500  # characters; an error may quote a key or a value of any length


def _validate_contract(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if hasattr(value, "validate"):  # a pandera schema or model
        return value.to_schema() if hasattr(value, "to_schema") else value
    if isinstance(value, dict):
        value = {str(column): expectation or {} for column, expectation in value.items()}
    return handler(value)


def _serialize_contract(value: Any, handler: SerializerFunctionWrapHandler) -> Any:
    return handler(value) if isinstance(value, dict) else describe_object(value)


class Spec(SpecModel):
    """One description of a selection. Only `data` and `target` are required; in Python the data
    may be a frame instead."""

    data: Source | None = Field(
        default=None, title="Data", description="Files, a folder, an fsspec URL or a database."
    )
    target: Label | list[Label] = Field(
        description="The column to explain, or several for one list. A row needs them all."
    )
    task: Literal["classification", "regression"] | None = Field(
        default=None,
        description="By default classification for text, two values, or up to 10 whole numbers.",
    )
    columns: Columns = Field(default=Columns(), description="The roles of some columns.")
    by: Label | None = Field(
        default=None, title="By", description="A column; each of its values gets its own selection."
    )
    expect: Annotated[
        dict[str, Expectation],
        WrapValidator(_validate_contract),
        WrapSerializer(_serialize_contract),
    ] = Field(
        default={}, description="A contract for each column; in Python also a pandera schema."
    )
    dependence: Literal["auto", "none"] = Field(
        default="auto",
        description="Infer entities, copies, fields and order, or take the rows as independent.",
    )
    bins: Bins = Field(default=Bins(), description="For the counting fitnesses and rankers.")
    screen: Screen | None = Field(
        default=None, title="Screen", description="A ranker that narrows the table first."
    )
    search: methods.Search = Field(default=methods.Auto(), description="How subsets are proposed.")
    fitness: methods.Fitness | None = Field(
        default=None,
        title="Fitness",
        description="How a subset is scored. A named search uses information by default.",
    )
    estimator: Model | None = Field(
        default=None, title="Estimator", description="The model to select the features for."
    )
    scoring: Scoring | None = Field(
        default=None,
        description="A scikit-learn scorer's name; in Python also a scorer or a callable.",
    )
    cv: CrossValidation | None = Field(
        default=None, title="Cv", description="The folds on which subsets are scored."
    )
    tolerance: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="The fraction of the best skill that a shorter list may give up: 0.005.",
    )
    goal: Literal["minimal", "proven", "all-relevant"] = Field(
        default="minimal",
        description="The shortest list that predicts as well as any, only the columns that are "
        "proven to add to the others, or every column that carries signal.",
    )
    size: Size = Field(default=Size(), description="Bounds on the list's length, or that length.")
    confirm: Confirm = Field(
        default=Confirm(),
        description="The tests' level; false returns a named search's own winner.",
    )
    assess: Assess | None = Field(
        default=None,
        title="Assess",
        description="Repeat the whole selection in outer folds, for an honest score.",
    )
    leaks: Literal["auto", "warn", "exclude", "fail"] = Field(
        default="auto",
        description="What to do with a column that gives the target away. auto excludes a recoding "
        "of it, an in-sample target encoding and a column whose missing values show it, and warns "
        "of any other likely leak.",
    )
    keep_previous: bool = Field(
        default=False,
        description="Keep the stored features unless the new ones predict significantly better.",
    )
    gate: Gate = Field(
        default=Gate(), description="What a new answer must meet to replace the stored one."
    )
    budget: Budget = Field(default=Budget(), description="Limits on the search.")
    seed: int = Field(default=0, ge=0, description="Seeds every random choice.")
    runner: Runner = Field(default=Runner(), description="Where the work is computed.")
    output: Location | None = Field(
        default=None, description="A folder or URL for the result and checkpoints."
    )
    credentials: str | None = Field(default=None, description="A Prefect Secret block's name.")

    @field_validator("assess", mode="before")
    @classmethod
    def _expand_assess_flag(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("target", mode="wrap")
    @classmethod
    def _validate_target(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            target = handler(value)
        except ValidationError:
            raise ValueError("must be a name or a number, or a list of them") from None
        if not isinstance(target, list):
            return target
        if not target or len(set(target)) < len(target):
            raise ValueError("must name at least one column, without duplicates")
        return target if len(target) > 1 else target[0]

    @model_validator(mode="after")
    def _check_target_roles(self) -> Self:
        if self.by is not None and self.by in (*self.targets, *self.columns.roles.values()):
            raise ValueError("by must not be the target or a column with a role")
        roles = self.columns.roles
        if "event" in roles and ("exposure" in roles or len(self.targets) > 1):
            raise ValueError("columns.event requires one target, a time, and no columns.exposure")
        for role in ("exposure", "event"):
            if role in roles and self.task == "classification":
                raise ValueError(f"columns.{role} needs a numeric target, not task: classification")
        return self

    @model_validator(mode="after")
    def _check_method_roles(self) -> Self:
        fitness = self.fitness if self.search.kind == "auto" else self.effective_fitness
        search_ranker = getattr(self.search, "by", None)
        self._check_supported_roles("fitness", fitness)
        has_simple_target = len(self.targets) == 1 and methods.TARGET_ROLES.isdisjoint(
            self.columns.roles
        )
        if (self.estimator or self.scoring is not None) and not has_simple_target:
            raise ValueError(
                "estimator and scoring need one target, without columns.exposure or columns.event"
            )
        self._check_supported_roles("ranker", search_ranker)
        self._check_supported_roles("ranker", self.screen.by if self.screen else None)
        return self

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        fitness = self.fitness
        if fitness and self.estimator:
            raise ValueError("estimator and fitness both say how a subset is scored; set one")
        if fitness and self.scoring is not None and getattr(fitness, "metric", "") is not None:
            raise ValueError(f"scoring conflicts with the metric of the fitness {fitness.kind!r}")
        if self.cv and isinstance(fitness, methods.HeldOut):
            is_default = isinstance(fitness.folds, int) and fitness.folds == CrossValidation().folds
            if fitness.holdout or not is_default:
                raise ValueError("cv conflicts with fitness.folds and fitness.holdout; set one")
        if self.effective_cv and self.columns.split is not None:
            raise ValueError("cv and columns.split both say which rows validate; set one")
        if self.cv and self.cv.gap and self.columns.time is None:
            raise ValueError("cv.gap requires columns.time")
        return self

    def _check_supported_roles(self, category: str, method: methods.Method | None) -> None:
        roles = {*self.columns.roles} - _UNIVERSAL_ROLES
        if len(self.targets) > 1:
            roles.add("targets")
        if method and (unsupported := roles - method.roles):
            role = min(unsupported)
            described = "several targets" if role == "targets" else f"columns.{role}"
            alternatives = "fitnesses r2, lightgbm and estimator"
            if unsupported & methods.TARGET_ROLES:
                alternatives = "fitness lightgbm"
            raise SpecError(
                f"the {category} {method.kind!r} cannot honour {described}; "
                f"search: auto and the {alternatives} can"
            )

    @property
    def targets(self) -> list[Label]:
        return self.target if isinstance(self.target, list) else [self.target]

    @property
    def effective_fitness(self) -> methods.Method:
        """The fitness, completed by `estimator` and `scoring`."""
        if self.estimator:
            name, params = self.estimator.name, self.estimator.params
            return methods.Estimator(estimator=name, params=params, metric=self.scoring)
        if self.scoring is not None:
            return (self.fitness or methods.Lightgbm()).model_copy(update={"metric": self.scoring})
        return self.fitness or (methods.Lightgbm() if self.cv else methods.Information())

    @property
    def has_user_metric(self) -> bool:
        """Whether the user's own estimator or metric scores the selection path."""
        fitness = self.effective_fitness
        return isinstance(fitness, methods.Estimator) or (
            isinstance(fitness, methods.Lightgbm)
            and fitness.metric is not None
            and len(self.targets) == 1
            and methods.TARGET_ROLES.isdisjoint(self.columns.roles)
        )

    @property
    def effective_cv(self) -> CrossValidation | None:
        """`cv`, or the splitter or index pairs in `fitness.folds`."""
        folds = getattr(self.fitness, "folds", 0)
        return self.cv if isinstance(folds, int) else CrossValidation(folds=folds)

    @property
    def effective_task(self) -> str | None:
        """`task`, or the one that the estimator implies."""
        if self.task or not isinstance(fitness := self.effective_fitness, methods.Estimator):
            return self.task
        model = fitness.make_estimator()
        if is_classifier(model):
            return "classification"
        return "regression" if is_regressor(model) else None

    @property
    def declared_text_columns(self) -> list[str]:
        """The columns that `expect` declares as text, which are exempt from type inference."""
        contract = self.expect if isinstance(self.expect, dict) else {}
        return [name for name, each in contract.items() if each.type in ("text", "category")]

    def check_unsegmented(self, operation: str) -> None:
        """Raise SpecError if `by` is set, as `operation` returns one result for one table."""
        if self.by is not None:
            raise SpecError(
                f"Bad spec: {operation} does not support `by`; give it one segment's rows"
            )

    def plain(self) -> dict[str, Any]:
        """Return the spec as JSON-compatible data, including every default."""
        return self.model_dump(mode="json", exclude_none=True, fallback=describe_object)

    @classmethod
    def parse(cls, fields: Any) -> Self:
        """Validate a dict of fields and return the spec.

        Parameters
        ----------
        fields : dict
            The same keys and values as in a spec file.

        Raises
        ------
        SpecError
            The fields are invalid. One message lists all errors.
        """
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            lines = [line for detail in error.errors() for line in _format_validation_error(detail)]
        raise SpecError(format_errors("Bad spec", list(dict.fromkeys(lines))))

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a YAML spec.

        Parameters
        ----------
        path : str or path
            The spec file. Relative paths in it are resolved against its directory.
        **overrides
            Fields that override those in the file.

        Raises
        ------
        SpecError
            The file cannot be read, lacks `data`, or is invalid. One message lists all errors.
        """
        file = Path(path).expanduser()
        fields = read_yaml(file)
        fields["data"] = resolve_source_paths(fields.get("data"), file.parent)
        if isinstance(fields.get("output"), str):
            fields["output"] = make_absolute(fields["output"], file.parent)
        if overrides.get("data") is not None:
            overrides["data"] = merge_sources(fields["data"], overrides["data"])
        spec = cls.parse(fields | overrides)
        if spec.data is None:
            raise SpecError("Bad spec: data: is required")
        return spec

    def anchored(self) -> Self:
        """Return a copy with absolute paths, which is independent of the working directory."""
        data = self.data and Source.model_validate(
            resolve_source_paths(self.data.model_dump(exclude_none=True))
        )
        output = self.output and make_absolute(self.output)
        return self.model_copy(update={"data": data, "output": output})


def merge_sources(base: Any, override: Any) -> dict[str, Any]:
    """Merge two values of `data`. A path replaces a database and vice versa; options are kept."""

    def get_fields(data: Any) -> dict[str, Any]:
        if isinstance(data, Source):
            return data.model_dump(exclude_defaults=True)
        return data if isinstance(data, dict) else {"path": data}

    fields = get_fields(override)
    replaced = {
        name
        for key, names in _CONFLICTING_SOURCE_KEYS.items()
        if fields.get(key) is not None
        for name in names
    }
    kept = {k: v for k, v in get_fields(base).items() if k not in replaced and v is not None}
    return kept | fields


def _format_validation_error(detail: Any) -> list[str]:
    """Convert one of pydantic's error details to lines of the form `path.to.key: message`."""
    location = detail["loc"]
    path = ".".join(str(part) for part in location if part not in _LABEL_TYPE_NAMES)
    message = "is required" if detail["type"] == "missing" else detail["msg"]
    if location and location[-1] in _LABEL_TYPE_NAMES:
        message = "must be a name or a number"
    lines = message.removeprefix("Value error, ").removeprefix("Input ").splitlines()
    return [(f"{path}: {line}" if path else line)[:MAX_ERROR_LENGTH] for line in lines]
