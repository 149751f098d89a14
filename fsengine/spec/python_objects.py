"""Python objects inside a spec: their descriptions and fingerprints, and estimators by name."""

import functools
import inspect
from collections.abc import Collection
from importlib import import_module
from typing import Any

lazy import lightgbm
lazy from lightgbm.basic import _ConfigAliases
lazy from sklearn.utils import all_estimators

from fsengine.errors import SpecError, format_suggestion

# The versions of these packages are part of the run key, so their objects need no `version`.
_VERSIONED_PACKAGES = ("sklearn", "lightgbm", "numpy")
# The estimators of optional packages. A fingerprint includes the package's version.
_OPTIONAL_ESTIMATORS = frozendict(
    XGBClassifier="xgboost",
    XGBRegressor="xgboost",
    CatBoostClassifier="catboost",
    CatBoostRegressor="catboost",
)
# LightGBM would ignore or misapply these. Each value lists canonical names.
_LIGHTGBM_PARAMS_BY_REFUSAL = frozendict({
    "it is for files, the network or LightGBM's command line": (
        "config task data valid input_model output_model output_result snapshot_freq save_binary "
        "saved_feature_importance_type convert_model convert_model_language refit_decay_rate "
        "forcedsplits_filename forcedbins_filename parser_config_file header two_round "
        "label_column weight_column group_column ignore_column precise_float_parser pre_partition "
        "machines num_machines machine_list_filename local_listen_port time_out"
    ),
    "no validation set is passed to LightGBM; set n_estimators instead": (
        "early_stopping_round early_stopping_min_delta first_metric_only"
    ),
    "it refers to columns by index, and the indices differ between subsets": (
        "max_bin_by_feature cegb_penalty_feature_lazy cegb_penalty_feature_coupled "
        "categorical_feature"
    ),
    "predictions always use the whole model": (
        "start_iteration_predict num_iteration_predict predict_raw_score predict_leaf_index "
        "predict_contrib predict_disable_shape_check pred_early_stop pred_early_stop_freq "
        "pred_early_stop_margin"
    ),
})  # fmt: skip
_LIGHTGBM_METRIC_PARAMS = frozenset({
    "metric", "metric_freq", "is_provide_training_metric", "eval_at", "multi_error_top_k",
    "auc_mu_weights",
})  # fmt: skip


def describe_object(value: Any) -> dict[str, Any]:
    """Return the qualified name and any `version` of a function, class, estimator or schema."""
    definition = value if _is_definition(value) else type(value)
    description = {"python": f"{definition.__module__}.{definition.__qualname__}"}
    if (version := getattr(value, "version", None)) is not None:
        description["version"] = str(version)
    return description


def _is_definition(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value)


def get_fingerprint(value: Any) -> Any:
    """Return JSON-compatible data that changes whenever `value` could give different scores.

    Raises LookupError, with the qualified name, for user code that declares no `version`.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [get_fingerprint(item) for item in value]
    if isinstance(value, dict):
        return sorted(([repr(key), get_fingerprint(item)] for key, item in value.items()), key=repr)
    if hasattr(value, "tolist") and not inspect.isclass(value):
        return get_fingerprint(value.tolist())
    description = describe_object(value)
    name, has_version = description["python"], "version" in description
    if (package := name.split(".")[0]) in _OPTIONAL_ESTIMATORS.values():
        description["package"] = import_module(package).__version__
    elif not has_version and package not in _VERSIONED_PACKAGES:
        raise LookupError(name)
    if hasattr(value, "get_params") and not inspect.isclass(value):
        return [description, get_fingerprint(value.get_params(deep=False))]
    if has_version or _is_definition(value):
        return description
    if not hasattr(value, "__dict__"):  # opaque state, as in a random generator
        raise LookupError(name)
    return [description, get_fingerprint(vars(value))]


@functools.cache
def _get_allowed_estimators() -> dict[str, type]:
    boosters = {name: getattr(lightgbm, name) for name in ("LGBMClassifier", "LGBMRegressor")}
    return dict(all_estimators(["classifier", "regressor"])) | boosters


def get_estimator_class(name: str) -> type:
    """Look `name` up in an allowlist, so that a spec can never import arbitrary code."""
    module, _, class_name = name.rpartition(".")
    if (package := _OPTIONAL_ESTIMATORS.get(class_name)) and module in ("", package):
        try:
            estimator_class: type = getattr(import_module(package), class_name)
        except ModuleNotFoundError:
            raise SpecError(f"{class_name} needs the package {package}; install it") from None
        return estimator_class
    allowed = _get_allowed_estimators()
    if class_name in allowed and module.split(".")[0] in ("", "sklearn", "lightgbm"):
        return allowed[class_name]
    raise SpecError(
        f"{name!r} is not a classifier or regressor of scikit-learn, LightGBM, XGBoost or CatBoost"
        + format_suggestion(class_name, allowed)
    )


@functools.cache
def get_lightgbm_aliases() -> dict[str, str]:
    """Map each LightGBM parameter alias to its canonical name. No public API lists them."""
    aliases = _ConfigAliases._get_all_param_aliases()
    return {alias: canonical for canonical, names in aliases.items() for alias in names}


def check_lightgbm_params(
    params: dict[str, Any], *, wrapper_params: Collection[str] = ()
) -> dict[str, Any]:
    """Reject names that LightGBM would not apply, which it only logs.

    `wrapper_params` are the additional names that a scikit-learn wrapper accepts.
    """
    aliases, keys_by_name = get_lightgbm_aliases(), dict[str, str]()
    for key, value in params.items():
        if key in wrapper_params:
            continue
        if (name := aliases.get(key)) is None:
            raise ValueError(f"LightGBM has no parameter {key!r}{format_suggestion(key, aliases)}")
        reasons = [k for k, names in _LIGHTGBM_PARAMS_BY_REFUSAL.items() if name in names.split()]
        # LightGBM joins its parameters with spaces, so whitespace would inject another parameter.
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, str) and any(map(str.isspace, item)) for item in items):
            reasons.append("its value contains whitespace")
        if not wrapper_params:  # a wrapper lists its defaults too, and is also used elsewhere
            if name in _LIGHTGBM_METRIC_PARAMS:
                reasons.append("LightGBM computes no score; set `metric` beside `params`")
            if (previous := keys_by_name.setdefault(name, key)) != key:
                reasons.append(f"it is an alias of {previous!r}, which is set too")
        if reasons and value is not None:
            raise ValueError(f"the LightGBM parameter {key!r} is not allowed here: {reasons[0]}")
    return params
