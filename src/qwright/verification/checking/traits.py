"""Look up in a model the traits that a table's limits speak of."""

from collections.abc import Callable, Sequence

from qwright.graph.operators import attribute, required
from qwright.targets.rows import Aspect, Condition, Limit, Trait
from qwright.verification.checking.patterns import PATTERNS
from qwright.verification.checking.sites import Site


def breaks(site: Site, limit: Limit) -> bool:
    return all(_holds(site, condition) for condition in limit.conditions)


def _holds(site: Site, condition: Condition) -> bool:
    found = _look_up(site, condition.trait)
    values = found if isinstance(found, list | tuple) else [found]
    return any((v in condition.values) == condition.inside for v in values if v is not None)


def _look_up(site: Site, trait: Trait) -> object:
    """One value, several, or None where the trait does not apply."""
    if isinstance(trait.of, int):
        if trait.aspect is Aspect.GIVEN:
            return site.value(trait.of) is not None
        return None if site.value(trait.of) is None else _OF_INPUTS[trait.aspect](site, trait.of)
    if trait.aspect is Aspect.PATTERN:
        return PATTERNS[trait.of](site)
    stated = attribute(site.node, trait.of, trait.default)
    if trait.aspect is Aspect.AXES_FROM_END and stated >= 0:
        return stated - (site.folded.shapes[required(site.node)].rank or 0)
    return stated


def _rank(site: Site, index: int) -> int | None:
    value = site.value(index)
    return None if value is None else site.folded.shapes[value].rank


def _is_shared(site: Site, index: int) -> bool | None:
    codes = site.codes(index)
    return None if codes is None else codes.reader_count > 1


def _is_symmetric(site: Site, index: int) -> bool | None:
    codes = site.codes(index)
    return None if codes is None else codes.is_symmetric


def _values(site: Site, index: int) -> Sequence[object] | None:
    array = site.folded.small_constant(site.value(index))
    return None if array is None else list(set(array.ravel().tolist()))


_OF_INPUTS: dict[Aspect, Callable[[Site, int], object]] = {
    Aspect.CODES: lambda site, index: codes.type if (codes := site.codes(index)) else "none",
    Aspect.CONSTANT: Site.is_constant,
    Aspect.GRANULARITY: Site.granularity,
    Aspect.OUTPUTS: lambda site, _: sum(bool(value.name) for value in site.node.outputs),
    Aspect.RANK: _rank,
    Aspect.SHARED: _is_shared,
    Aspect.SYMMETRIC: _is_symmetric,
    Aspect.TYPE: Site.type,
    Aspect.VALUES: _values,
}
