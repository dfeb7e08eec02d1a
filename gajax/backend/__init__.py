"""Device selection, compilation and execution of JAX programs."""

from gajax.backend.device_state import (
    fetch_rows,
    merge_seed_axis,
    split_seed_axis,
    stack_seeds,
    to_device,
    to_host,
    unstack_seeds,
    use_device,
)
from gajax.backend.placement import (
    BackendConfig,
    get_backend_config,
    get_devices,
    get_worker_devices,
)
from gajax.backend.programs import (
    bind_program,
    call_program,
    compile_ahead,
    compute_fingerprint,
    get_workspace_bytes,
    launch_program,
    lower_for_device,
    lower_to_text,
    map_on_cores,
    pin_jax_config,
)

__all__ = [
    "BackendConfig",
    "bind_program",
    "call_program",
    "compile_ahead",
    "compute_fingerprint",
    "fetch_rows",
    "get_backend_config",
    "get_devices",
    "get_worker_devices",
    "get_workspace_bytes",
    "launch_program",
    "lower_for_device",
    "lower_to_text",
    "map_on_cores",
    "merge_seed_axis",
    "pin_jax_config",
    "split_seed_axis",
    "stack_seeds",
    "to_device",
    "to_host",
    "unstack_seeds",
    "use_device",
]
