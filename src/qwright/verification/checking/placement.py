"""Hold each node against a target's table: where it runs, and in which partition."""

import shlex
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qwright.graph.operators import DQ, Q, operator
from qwright.graph.walk import reads
from qwright.shapes.fixing import open_dims
from qwright.targets import Target
from qwright.targets.cpu import CPU
from qwright.targets.rows import OPTIMIZE, OUTPUT, REQUANTIZE, Effect, Row
from qwright.verification.checking.complaints import Complaint
from qwright.verification.checking.folding import Folded
from qwright.verification.checking.sites import Site
from qwright.verification.checking.traits import breaks

_UNKNOWN = "?"
_WITH_ITS_UNIT = Complaint(Effect.FALLS_BACK, "it belongs to a node unit that falls back")
_ALONE = Complaint(Effect.FALLS_BACK, "it would be all of its partition")


class Placement:
    def __init__(self, model: ir.Model, folded: Folded, target: Target) -> None:
        self._folded, self._target = folded, target
        self._dims = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in open_dims(model))
        self.sites = {node: Site(node, folded, target) for node in folded.nodes}
        self.fallbacks: dict[ir.Node, Complaint] = {}
        self.findings: list[tuple[ir.Node, Complaint]] = []
        units = {node: site for node, site in self.sites.items() if self._is_unit(site)}
        owners: dict[ir.Node, list[ir.Node]] = {}
        for node, site in units.items():
            for member in site.members():
                owners.setdefault(member, []).append(node)
        for node, site in self.sites.items():
            if self._stands_alone(node, owners):
                self._judge(site)
        for member, its_units in owners.items():
            if any(unit in self.fallbacks for unit in its_units):
                self.fallbacks.setdefault(member, _WITH_ITS_UNIT)
        self.partitions = self._partitions()

    def _is_unit(self, site: Site) -> bool:
        return self._target.quantizes_every_tensor and site.unit_codes is not None

    def _stands_alone(self, node: ir.Node, owners: Mapping[ir.Node, list[ir.Node]]) -> bool:
        """The runtime copies a shared DQ for each reader, and not all of those may be units."""
        if operator(node) == DQ and node in owners:
            return len(self._folded.readers(node.outputs[0])) > len(owners[node])
        return node not in owners

    def _judge(self, site: Site) -> None:
        """A node that falls back meets no other limit, but the CPU must have a kernel for it."""
        complaints = list(dict.fromkeys(self._complaints(site)))
        if fallback := next((c for c in complaints if c.effect is Effect.FALLS_BACK), None):
            self.fallbacks[site.node] = fallback
            complaints = list(_of_types(site, CPU))
        self.findings += [(site.node, complaint) for complaint in complaints]

    def _complaints(self, site: Site) -> Iterator[Complaint]:
        target = self._target
        row = target.operators.get(site.operator)
        if site.node.domain and site.operator in (Q, DQ) and not target.takes_contrib_quantizers:
            row = None
        if row is None and target.partitions:
            mend = REQUANTIZE if _computes_on_integers(site) else None
            yield Complaint(Effect.FALLS_BACK, "the table has no such operator", mend)
            return
        yield from self._of_shapes(site)
        if row is not None and self._is_unit(site):
            if site.unit_codes not in row.codes:
                yield Complaint(
                    row.refusal, f"it has no form for {site.unit_codes} codes", REQUANTIZE
                )
        else:
            yield from _of_types(site, target)
        for limit in (*(row.limits if row else ()), *target.limits):
            if breaks(site, limit):
                yield Complaint(limit.effect, limit.reason, limit.mend)
        if target.quantizes_every_tensor and row is not None and _is_broken_unit(site, row):
            reason = "it stands between codes but is no whole node unit, so it runs in float"
            yield Complaint(Effect.SLOW, reason, OPTIMIZE)

    def _of_shapes(self, site: Site) -> Iterator[Complaint]:
        target, node = self._target, site.node
        facts = [self._folded.shapes[v] for v in (*node.inputs, *node.outputs) if v and v.name]
        if target.needs_fixed_shapes:
            shapes = [fact.static_shape() for fact in facts]
            if None in shapes and self._dims:
                yield Complaint(Effect.FALLS_BACK, "a dim is dynamic", f"{OPTIMIZE} {self._dims}")
            elif None in shapes:
                yield Complaint(Effect.FALLS_BACK, "a shape is not known until the model runs")
            elif any(0 in (shape or ()) for shape in (*shapes[:1], *shapes[-1:])):
                yield Complaint(Effect.FALLS_BACK, "a tensor is empty", OPTIMIZE)
        if target.max_rank and any((fact.rank or 0) > target.max_rank for fact in facts):
            reason = f"a tensor has more than {target.max_rank} axes"
            yield Complaint(Effect.FALLS_BACK, reason, OPTIMIZE)

    def _partitions(self) -> list[int]:
        """A partition closes when all that could still join it waits for a node on the CPU."""
        stages: dict[ir.Node, int] = {}
        groups: dict[tuple[ir.Graph | None, int], list[ir.Node]] = {}
        for node in self.sites:
            before = [self._folded.source(value).producer() for value in reads(node)]
            stages[node] = max(
                (
                    stages[earlier] + (node in self.fallbacks and earlier not in self.fallbacks)
                    for earlier in before
                    if earlier in stages and earlier.graph is node.graph
                ),
                default=0,
            )
            if node not in self.fallbacks:
                groups.setdefault((node.graph, stages[node]), []).append(node)
        for first, *others in groups.values():
            if self._target.quantizes_every_tensor and not others and operator(first) in (Q, DQ):
                self.fallbacks[first] = _ALONE
        return [len(nodes) for nodes in groups.values() if nodes[0] not in self.fallbacks]


def _of_types(site: Site, target: Target) -> Iterator[Complaint]:
    row = target.operators.get(site.operator)
    if row is None:
        return
    dtype = site.type(row.typed_by) or site.type(OUTPUT)
    if dtype == _UNKNOWN and target.partitions:
        yield Complaint(Effect.FALLS_BACK, "its type is not known")
    elif dtype not in (*row.types, _UNKNOWN):
        where = "it" if target.partitions else "the CPU"
        mend = OPTIMIZE if target.partitions and dtype == "int64" else None
        yield Complaint(row.refusal, f"{where} has no kernel for {dtype}", mend)


def _computes_on_integers(site: Site) -> bool:
    name = site.node.op_type
    return name.startswith("QLinear") or "Quantize" in name or name.endswith(("Integer", "NBits"))


def _is_broken_unit(site: Site, row: Row) -> bool:
    return bool(row.codes) and site.touches_codes and site.unit_codes is None
