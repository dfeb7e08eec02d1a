"""Every field of a saved `Fit`, as docs/file-format.md describes them.

The names are the format. A new field needs a default; any other change needs a new version and a
migration.
"""

from typing import NamedTuple

from gajax.inference import fit_summary
from gajax.inference.fit_summary import FitSummary
from gajax.records import Cost, Description, History, Run
from gajax.search import RunState
from gajax.storage.codec import (
    ARRAY,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    Codec,
    create_mapping_codec,
    create_optional_codec,
    create_sequence_codec,
    create_struct_codec,
)
from gajax.storage.experiments import Experiment, StoredColumn
from gajax.storage.fit_spec import SETTING, FitSpec
from gajax.storage.run_state import SearchCheckpoint, flatten_method_state

VERSION = 3


class ReferencePoint(NamedTuple):
    """The loss at one point, which resupplied code must reproduce, since code is not stored."""

    params: dict[str, float]
    loss: float


class SavedFit(NamedTuple):
    """The content of a file. In a checkpoint, `findings` is None until the search has ended."""

    trail: SearchCheckpoint
    witness: ReferencePoint | None = None
    findings: FitSummary | None = None


_NAMES, _PARAMS, _SETTINGS = (
    create_sequence_codec(TEXT),
    create_mapping_codec(NUMBER),
    create_mapping_codec(SETTING),
)
_HISTORY = create_struct_codec(
    History, steps=ARRAY, evaluations=ARRAY, losses=ARRAY, extinctions=ARRAY
)
_METHOD_STATE = Codec(
    lambda tree, arrays: _SETTINGS.write(dict(sorted(flatten_method_state(tree).items())), arrays),
    _SETTINGS.read,
)
_COST = create_struct_codec(Cost, seconds=NUMBER, evaluations=INTEGER)

EXPERIMENT = create_struct_codec(
    Experiment,
    source=TEXT,
    label=TEXT,
    names=_NAMES,
    columns=create_mapping_codec(
        create_struct_codec(
            StoredColumn,
            title=TEXT,
            unit=create_optional_codec(TEXT),
            values=ARRAY,
            sides=create_optional_codec(ARRAY),
        )
    ),
    constants=_PARAMS,
    is_selected=create_optional_codec(ARRAY),
)
_FIT_SPEC = create_struct_codec(
    FitSpec,
    options=_SETTINGS,
    automatic=_NAMES,
    experiments=create_sequence_codec(EXPERIMENT),
    method=TEXT,
    settings=_SETTINGS,
    seed=INTEGER,
    sha256=TEXT,
)
_STATE = create_struct_codec(
    RunState,
    key=ARRAY,
    values=ARRAY,
    loss=NUMBER,
    steps=INTEGER,
    evaluations=INTEGER,
    history=_HISTORY,
    stop_reason=create_optional_codec(TEXT),
    memory=_METHOD_STATE,
    valleys=create_optional_codec(ARRAY),
)
_SEARCH_CHECKPOINT = create_struct_codec(
    SearchCheckpoint,
    job=_FIT_SPEC,
    numbers=create_sequence_codec(INTEGER),
    states=create_sequence_codec(_STATE),
    calibration=create_optional_codec(_COST),
    spent=NUMBER,
    seconds=NUMBER,
    platforms=create_sequence_codec(create_mapping_codec(TEXT)),
)

_RUN = create_struct_codec(
    Run,
    index=INTEGER,
    params=_PARAMS,
    loss=NUMBER,
    evaluations=INTEGER,
    steps=INTEGER,
    stop_reason=TEXT,
    history=_HISTORY,
    valleys=create_optional_codec(ARRAY),
)
_DESCRIPTION = create_struct_codec(
    Description,
    model=TEXT,
    loss=TEXT,
    sources=_NAMES,
    experiments=INTEGER,
    outputs=_NAMES,
    inputs=_NAMES,
    hidden=_NAMES,
    constants=_NAMES,
    unused_columns=_NAMES,
    time=create_optional_codec(TEXT),
    simulation=create_optional_codec(TEXT),
    scored=INTEGER,
    skipped=INTEGER,
    held_out=INTEGER,
)
_UNCERTAINTY = create_struct_codec(
    fit_summary.Uncertainty,
    names=_NAMES,
    values=ARRAY,
    errors=ARRAY,
    freedom=ARRAY,
    correlations=create_optional_codec(ARRAY),
    bounds=ARRAY,
    basis=TEXT,
    profiles=create_mapping_codec(ARRAY),
)
_SCORE = create_struct_codec(
    fit_summary.Score,
    output=TEXT,
    part=TEXT,
    samples=INTEGER,
    rmse=NUMBER,
    fit_percent=NUMBER,
    aic=NUMBER,
    bic=NUMBER,
    log_likelihood=NUMBER,
    chi_squared=NUMBER,
    accuracy=NUMBER,
)
_TRACE = create_struct_codec(
    fit_summary.Trace,
    output=TEXT,
    experiment=TEXT,
    x=ARRAY,
    measured=ARRAY,
    predicted=ARRAY,
    is_held_out=ARRAY,
    errors=create_optional_codec(ARRAY),
    sides=create_optional_codec(ARRAY),
)
_FIT_SUMMARY = create_struct_codec(
    FitSummary,
    runs=create_sequence_codec(_RUN),
    best=_RUN,
    holdout_loss=create_optional_codec(NUMBER),
    warnings=create_sequence_codec(TEXT, list),
    description=_DESCRIPTION,
    method=TEXT,
    seed=INTEGER,
    seconds=NUMBER,
    calibration=_COST,
    placement=TEXT,
    derived=create_sequence_codec(
        create_struct_codec(
            fit_summary.Derived,
            name=TEXT,
            value=NUMBER,
            stderr=NUMBER,
            interval=create_sequence_codec(NUMBER),
        )
    ),
    loss_size=create_optional_codec(NUMBER),
    noise=TEXT,
    interrupted=BOOLEAN,
    uncertainty=_UNCERTAINTY,
    alternatives=create_sequence_codec(
        create_struct_codec(
            fit_summary.Alternative, kind=TEXT, changes=_PARAMS, loss=NUMBER, stderr=_PARAMS
        )
    ),
    remarks=create_mapping_codec(TEXT),
    scores=create_sequence_codec(_SCORE),
    curves=create_struct_codec(
        fit_summary.Traces,
        x_label=TEXT,
        y_labels=_NAMES,
        is_line=BOOLEAN,
        traces=create_sequence_codec(_TRACE),
        experiment_label=TEXT,
    ),
)

SAVED_FIT = create_struct_codec(
    SavedFit,
    trail=_SEARCH_CHECKPOINT,
    witness=create_optional_codec(create_struct_codec(ReferencePoint, params=_PARAMS, loss=NUMBER)),
    findings=create_optional_codec(_FIT_SUMMARY),
)
