"""What all ranks learn together after each step."""

from typing import Dict, List, NamedTuple


class StepStatus(NamedTuple):
    drain: bool
    save: bool
    not_finite: List[int]
    """The ranks whose loss is NaN or infinite."""
    logs: Dict[str, float]
    """They are averaged over the ranks."""
    waited: float
    """The seconds for which this rank waited for the last one."""
    sums: List[float]
    """The sums over the ranks of any further numbers that came with the requests."""
