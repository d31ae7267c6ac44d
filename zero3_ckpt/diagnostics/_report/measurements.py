"""The figures that a report saves."""

from dataclasses import dataclass, field

from zero3_ckpt.diagnostics._report.order import Order
from zero3_ckpt.diagnostics._report.report_file import Figure

# The reasons why a weight is gathered, and DeepSpeed's settings. They are the keys of `holders` and `settings`.
IN_USE = "in use"
LEAKED = "leaked"
REUSE = "stage3_max_reuse_distance"
LIVE = "stage3_max_live_parameters"
PREFETCH = "stage3_prefetch_bucket_size"
PERSISTENCE = "stage3_param_persistence_threshold"
BUCKET = "reduce_bucket_size"
HPZ = "zero_hpz_partition_size"
Settings = dict[str, int]
FIRST_OPTIONAL_FIELD = "engine"


@dataclass
class Measurements:
    """The memory figures of one engine on one rank. `watch` fills them in, and the advice and the chart read them.

    The docstring of `Report` describes each field.
    """

    patched: bool = False
    rank: Figure = 0
    steps: Figure = 0
    model_parameters: Figure = 0
    model_bytes: Figure = 0
    forward_peak_bytes: Figure = 0
    backward_peak_bytes: Figure = 0
    gradient_peak_bytes: Figure = 0
    device_peak_bytes: Figure | None = None
    settings: dict[str, Figure] = field(default_factory=dict)
    holders: dict[str, dict[str, Figure]] = field(default_factory=dict)
    leaking_modules: dict[str, Figure] = field(default_factory=dict)
    timeline: list[Figure] = field(default_factory=list)
    backward_starts_at: Figure | None = None
    # Files from release 0.1 lack the fields from here on.
    engine: Figure = 0
    model_class: str = ""
    completed: bool = True
    needed_at_once: dict[str, Figure] = field(default_factory=dict)
    tensor_sizes: list[Figure] = field(default_factory=list)
    bytes_of_each_size: list[Figure] = field(default_factory=list)
    bytes_per_element: Figure = 0
    reduce_bucket_bytes: Figure = 0
    saved_by_autograd_bytes: Figure = 0
    inherited_persistent_bytes: Figure = 0
    # Files from release 0.2 lack this one. Its keys are the fields of `_fit.Footprint`.
    footprint: dict[str, Figure] = field(default_factory=dict)
    # Files from release 0.3.1 and earlier lack these.
    has_optimizer: bool = True
    error: str = ""
    # This is None until a whole step has been seen, and in files from release 0.4 and earlier.
    order: Order | None = field(default=None, repr=False)

    @property
    def leaked_bytes(self) -> int:
        return sum(self.leaking_modules.values())

    @property
    def kept_bytes(self) -> dict[str, int]:
        """What each setting kept on purpose at the peak."""
        return {key: sum(self.holders.get(key, {}).values()) for key in (REUSE, PREFETCH, PERSISTENCE)}
