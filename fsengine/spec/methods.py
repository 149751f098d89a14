"""The settings of each search, fitness and ranker."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from fsengine.errors import format_suggestion
from fsengine.spec.base import SpecModel
from fsengine.spec.python_objects import check_lightgbm_params, describe_object
from fsengine.spec.validation import EstimatorSource, Folds, Scoring, make_estimator

# No `type` statements here: pydantic would add each alias to the JSON schema as a definition.
Count = Annotated[int, Field(ge=1)]
PopulationSize = Annotated[int, Field(ge=2, le=10_000)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
LightgbmParams = Annotated[dict[str, Any], AfterValidator(check_lightgbm_params)]
ROW_ROLES = frozenset({"group", "time", "weight"})
TARGET_ROLES = frozenset({"exposure", "event", "targets"})  # targets: several of them


def _check_callable(value: Any) -> Any:
    if not callable(value) and not hasattr(value, "score"):
        raise ValueError("must be a Python function or class; a spec file cannot name code")
    return value


Code = Annotated[
    Any, AfterValidator(_check_callable), PlainSerializer(describe_object, when_used="json")
]


class Method(SpecModel):
    kind: str
    roles: ClassVar[frozenset[str]] = frozenset()  # the column roles that it supports


def _make_kind_validator(union: Any) -> BeforeValidator:
    """Return a validator that expands a string or object to `{kind: ...}` and checks the kind."""
    literals = [model.model_fields["kind"].annotation for model in get_args(union)]
    kinds = [kind for literal in literals for kind in get_args(literal)]

    def normalize_method(value: Any) -> Any:
        if isinstance(value, Method):
            return value
        if isinstance(value, str):
            value = {"kind": value}
        elif hasattr(value, "fit"):
            value = {"kind": "estimator", "estimator": value}
        elif not isinstance(value, dict):
            value = {"kind": "custom", "code": value}
        if (kind := value.get("kind")) not in kinds:
            choices = "; choose from " + ", ".join(name for name in kinds if name != "custom")
            if kind is None:
                raise ValueError(f"needs a 'kind'{choices}")
            raise ValueError(f"unknown kind {kind!r}{format_suggestion(kind, kinds) or choices}")
        return value

    return BeforeValidator(normalize_method)


class PlainRanker(Method):
    """A ranker with no options."""

    kind: Literal[
        "pearson", "spearman", "anova", "chi-square", "information", "jmi", "cmim", "pairs",
        "linear", "network", "projection",
    ]  # fmt: skip


class Mrmr(Method):
    """Minimum redundancy, maximum relevance."""

    kind: Literal["mrmr"] = "mrmr"
    form: Literal["difference", "quotient"] = Field(
        default="difference", description="Relevance minus redundancy, or over it."
    )


class LightgbmRanker(Method):
    """Each column's share of LightGBM's cross-validated gain."""

    kind: Literal["lightgbm"] = "lightgbm"
    params: LightgbmParams = Field(default={}, description="LightGBM's own parameters.")
    roles = TARGET_ROLES | {"weight"}


class Forest(Method):
    """A random forest's out-of-bag decrease in impurity."""

    kind: Literal["forest"] = "forest"
    trees: Count = Field(default=100, description="The number of trees.")
    roles = frozenset({"weight"})


_Rankers = PlainRanker | Mrmr | LightgbmRanker | Forest
Ranker = Annotated[_Rankers, Field(discriminator="kind"), _make_kind_validator(_Rankers)]


class Auto(Method):
    """The default: tests decide who may be selected, and held-out loss who is."""

    kind: Literal["auto"] = "auto"


class Ranking(Method):
    """The best first columns of a ranker's order."""

    kind: Literal["ranking"] = "ranking"
    by: Ranker | None = Field(
        default=None, title="By", description="By default, each column's own fitness."
    )


class PlainSearch(Method):
    """A search with no options."""

    kind: Literal["forward", "backward", "exhaustive"]


class Floating(Method):
    """Forward steps, each followed by any backward steps that help."""

    kind: Literal["floating"] = "floating"
    patience: Count = Field(default=3, description="Sizes to try past the best one.")


class BestFirst(Method):
    """Always expands the best subset so far."""

    kind: Literal["best-first"] = "best-first"
    patience: Count = Field(default=5, description="Expansions in a row that may bring nothing.")


class Annealing(Method):
    """Simulated annealing."""

    kind: Literal["annealing"] = "annealing"
    chains: int = Field(default=8, ge=1, le=10_000, description="How many walks run side by side.")
    steps: Count | None = Field(
        default=None, description="Moves a chain; by default, until converged."
    )


class Genetic(Method):
    """A genetic algorithm."""

    kind: Literal["genetic"] = "genetic"
    population: PopulationSize = Field(default=30, description="The subsets in a generation.")


class Swarm(Method):
    """A binary particle swarm."""

    kind: Literal["swarm"] = "swarm"
    particles: PopulationSize = Field(default=12, description="The size of the swarm.")


class Scatter(Method):
    """Scatter search."""

    kind: Literal["scatter"] = "scatter"
    references: PopulationSize = Field(default=10, description="The size of the reference set.")


class Neighbourhood(Method):
    """Variable neighbourhood search."""

    kind: Literal["neighbourhood"] = "neighbourhood"
    depth: Count = Field(default=8, description="The most random moves in one shake.")


class CustomSearch(Method):
    """Your own search."""

    kind: Literal["custom"] = "custom"
    code: Code = Field(
        description="A generator function of a Space; it yields subsets and is sent scores."
    )


_Searches = (
    Auto | Ranking | PlainSearch | Floating | BestFirst | Annealing | Genetic | Swarm | Scatter
    | Neighbourhood
)  # fmt: skip
Search = Annotated[
    _Searches | SkipJsonSchema[CustomSearch],
    Field(discriminator="kind"),
    _make_kind_validator(_Searches | CustomSearch),
]


class Information(Method):
    """The subset's mutual information with the target, beyond chance."""

    kind: Literal["information"] = "information"
    shuffles: int = Field(
        default=10,
        ge=0,
        le=1000,
        description="Of the target, to see what chance alone would score.",
    )
    quantile: float = Field(
        default=0.9,
        ge=0,
        le=1,
        description="The quantile of the shuffles' scores that is taken off.",
    )
    redundancy: Literal["corrected", "published", "none"] = Field(
        default="corrected",
        description="The discount for overlap; the published one rewards noise.",
    )


class ChiSquare(Method):
    """−log p of the subset's joint table against the target."""

    kind: Literal["chi-square"] = "chi-square"


class Linear(Method):
    """A linear model's fit on the training rows."""

    kind: Literal["f-statistic", "p-value", "bic"]
    interactions: bool = Field(default=False, description="Add all pairwise products.")


class HeldOut(Method):
    folds: Folds = Field(
        default=5, description="The number of folds; in Python also a splitter or index pairs."
    )
    holdout: Fraction | None = Field(
        default=None, description="One validation share in place of folds."
    )
    roles = ROW_ROLES


class R2(HeldOut):
    """A linear model's held-out R²."""

    kind: Literal["r2"] = "r2"
    interactions: bool = Field(default=False, description="Add all pairwise products.")


class Lightgbm(HeldOut):
    """LightGBM's held-out score."""

    kind: Literal["lightgbm"] = "lightgbm"
    metric: Scoring | None = Field(
        default=None,
        description="By default r2, or log-loss for classes, or d2 for other kinds of target.",
    )
    params: LightgbmParams = Field(default={}, description="LightGBM's own parameters.")
    roles = ROW_ROLES | TARGET_ROLES


class Estimator(HeldOut):
    """A scikit-learn estimator's held-out score."""

    kind: Literal["estimator"] = "estimator"
    estimator: EstimatorSource = Field(description="A model by name; in Python any estimator.")
    metric: Scoring | None = Field(
        default=None, description="As `scoring`. By default r2, or log-loss for classes."
    )
    params: dict[str, Any] = Field(default={}, description="The estimator's parameters.")

    @model_validator(mode="after")
    def _check_constructible(self) -> Self:
        self.make_estimator()
        return self

    def make_estimator(self) -> Any:
        return make_estimator(self.estimator, self.params)


class CustomFitness(Method):
    """Your own fitness."""

    kind: Literal["custom"] = "custom"
    code: Code = Field(
        description="A function of (X, y), or a class with score(labels) and perhaps prepare(X, y)."
    )


_Fitnesses = Information | ChiSquare | Linear | R2 | Lightgbm | Estimator
Fitness = Annotated[
    _Fitnesses | SkipJsonSchema[CustomFitness],
    Field(discriminator="kind"),
    _make_kind_validator(_Fitnesses | CustomFitness),
]
