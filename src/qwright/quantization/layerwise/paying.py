"""Find the kernels that would be slower than float arithmetic, on any of a target's processors."""

from collections.abc import Hashable, Mapping

from qwright.quantization.allocation.min_cut import Network
from qwright.quantization.layerwise.durations import Durations
from qwright.quantization.layerwise.offers import Group, has_kernel
from qwright.quantization.settings import Settings
from qwright.targets.costs import Costs

DOES_NOT_PAY = "an integer kernel would be no faster at these sizes, so it computes in float"
_MARGIN = 1.05  # for the error of a prediction
_NEGLIGIBLE = 1e6  # multiply-adds, or about 20 microseconds
_INTEGERS, _FLOAT = object(), object()


def must_pay(durations: Durations, settings: Settings) -> bool:
    """Return whether speed decides: no option asks for the kernels, and the model is no toy."""
    is_asked_for = settings.blocks or settings.ranges or not settings.mixes_widths
    if is_asked_for or settings.is_static_only or not settings.target.trusts_costs:
        return False
    return durations.of_float_model(settings.target.costs[0]) > _NEGLIGIBLE


def pays(group: Group, durations: Durations, settings: Settings) -> bool:
    """Return whether a group's kernels beat float, not counting the tensors around it."""
    times = (_times(group, durations, costs) for costs in settings.target.costs)
    return all(own < in_float for own, in_float in times)


def not_paying(
    groups: Mapping[Hashable, Group], durations: Durations, settings: Settings
) -> set[Hashable]:
    """Return the groups whose kernels must go, so that every set of the rest pays everywhere.

    Convolutions pay together or not at all, so each processor's fastest plan is a minimum cut.
    What one of them leaves in float makes new edges for the others.
    """
    first = {unit: group for unit, group in groups.items() if has_kernel(group)}
    left, count = first, None
    while len(left) != count:
        count = len(left)
        for costs in settings.target.costs:
            left = _fastest(left, durations, costs)
    return first.keys() - left.keys()


def _fastest(
    groups: Mapping[Hashable, Group], durations: Durations, costs: Costs
) -> dict[Hashable, Group]:
    network = Network()
    for unit, group in groups.items():
        own, in_float = _times(group, durations, costs)
        network.link(_INTEGERS, unit, max(0, in_float - own))
        network.link(unit, _FLOAT, max(0, own - in_float))
    units = {choice.node: unit for unit, group in groups.items() for choice in group}
    for edge in durations.edges:
        ends = [units.get(node, _FLOAT) for node in edge.nodes] + [_FLOAT] * edge.meets_float
        network.link_all(dict.fromkeys(ends), round(_MARGIN * edge.time(costs)))
    paying = network.source_side(_INTEGERS, _FLOAT)
    return {unit: group for unit, group in groups.items() if unit in paying}


def _times(group: Group, durations: Durations, costs: Costs) -> tuple[int, int]:
    """Return its time as it is, with the margin, and in float."""
    own = sum(durations.on(costs, choice) for choice in group)
    return round(_MARGIN * own), round(sum(durations.on(costs, c.in_float()) for c in group))
