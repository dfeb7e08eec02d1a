"""The migration from format 1, which tagged structs with class names and stored states as lists."""

from typing import Any

from gajax.storage.codec import ArrayStore
from gajax.storage.experiments import hash_experiments
from gajax.storage.fit_spec import compute_checksum
from gajax.storage.schema import EXPERIMENT

_SETTING_TAGS = {
    "Param": "param",
    "FixedPoint": "fixed_point",
    "Network": "network",
    "Code": "code",
}
_HISTORY_FIELDS = ("steps", "evaluations", "losses", "extinctions")
_GA_STATE_FIELDS = (
    *("pool", "errors", "best", "best_error"),
    *("generation", "stalled", "era_stalled", "went_extinct"),
)
_LIMIT_REASONS = ("interrupted", "budget used", "generation limit reached", "step limit reached")


def upgrade_fit(content: Any, arrays: Any) -> dict[str, Any]:
    """Return format 1 `content` converted to format 2. Array offsets are unchanged."""
    tagged_run_state = content["Saved"]["trail"]["Trail"]
    saved_fit = _remove_tags(content)
    run_state, spec, summary = saved_fit["trail"], saved_fit["trail"]["job"], saved_fit["findings"]
    for section_name in ("options", "settings"):
        spec[section_name] = _convert_setting_tags(
            tagged_run_state["job"]["Job"][section_name]["dict"]
        )
    # These options are automatic now, but were fixed in format 1: an ODE started at its first row,
    # with the stated loss.
    spec["automatic"] += ["start_time", "loss", "row_step"]
    if spec["options"].get("steps"):
        spec["options"]["start_time"] = "first_row"

    for experiment in spec["experiments"]:
        experiment["columns"] = experiment.pop("series")
    experiments = [
        EXPERIMENT.read(experiment, ArrayStore(arrays)) for experiment in spec["experiments"]
    ]
    model = spec["options"]["model"]
    is_same_model = (
        not (summary and isinstance(model, str)) or summary["description"]["model"] == model
    )
    is_intact = spec.pop("data_sha256") == hash_experiments(experiments) and is_same_model
    spec["sha256"] = compute_checksum(model, experiments) if is_intact else ""

    reasons = {run["index"]: run["stop_reason"] for run in (summary["runs"] if summary else ())}
    run_state["states"] = [
        _upgrade_state(leaves, spec, reasons.get(run_index), arrays)
        for run_index, leaves in zip(
            run_state["numbers"], tagged_run_state["states"]["tuple"], strict=False
        )
    ]
    run_state["calibration"] = {"seconds": 0.0, "evaluations": 0}
    for platform in run_state["platforms"]:
        platform["backend"] = "cpu" if platform["device"] == "cpu" else "gpu"
    return saved_fit


def _upgrade_state(
    leaves: list[Any], spec: dict[str, Any], reason: str | None, arrays: bytes
) -> dict[str, Any]:
    """Convert a run's state. Only a GA keeps its `memory`; others resume from their best point."""
    untagged_leaves, empty_array = _remove_tags(leaves), ["<f8", [0], 0]
    state = {
        "key": untagged_leaves[0],
        "history": dict(zip(_HISTORY_FIELDS, untagged_leaves[-4:], strict=False)),
        "memory": {},
    }
    state["stop_reason"] = None if not reason or reason.endswith(_LIMIT_REASONS) else reason
    if len(leaves) == 2:  # Every parameter is fixed, so rescoring is cheap.
        return {"key": ["<u4", [0], 0], "values": empty_array, "memory": {}}
    if spec["method"] == "GA":
        stall_reason = f"no improvement in {spec['settings']['patience']} generations"
        stop_code, state["steps"], state["evaluations"], state["loss"] = untagged_leaves[10:14]
        state["stop_reason"] = [None, "target reached", stall_reason][stop_code]
        return state | {
            "values": empty_array,
            "memory": dict(zip(_GA_STATE_FIELDS, leaves[1:9], strict=True)),
        }
    if spec["method"] == "Hybrid":
        return state | dict(
            zip(("steps", "evaluations", "values", "loss"), untagged_leaves[1:5], strict=True)
        )
    evaluation_count = ArrayStore(arrays).read_array(untagged_leaves[-14])
    return state | {
        "steps": untagged_leaves[-6],
        "evaluations": int(evaluation_count),
        "values": untagged_leaves[-13],
        "loss": untagged_leaves[-5],
    }


def _remove_tags(content: Any) -> Any:
    """Return `content` without the tags around structs, containers and non-finite numbers."""
    if isinstance(content, list):
        return [_remove_tags(item) for item in content]
    if not isinstance(content, dict):
        return content
    (payload,) = content.values()
    if isinstance(payload, dict):
        return {name: _remove_tags(item) for name, item in payload.items()}
    return _remove_tags(payload)


def _convert_setting_tags(settings: dict[str, Any]) -> dict[str, Any]:
    def convert_value(content: Any) -> Any:
        if isinstance(content, list):
            return [convert_value(item) for item in content]
        if not isinstance(content, dict):
            return content
        ((tag, payload),) = content.items()
        return {
            _SETTING_TAGS.get(tag, tag): _convert_setting_tags(payload)
            if isinstance(payload, dict)
            else convert_value(payload)
        }

    return {name: convert_value(item) for name, item in settings.items()}
