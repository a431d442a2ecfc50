"""Apply rules until none fires."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qwright.graph.collector import collector_paused
from qwright.graph.operators import operator
from qwright.graph.qdq import QuantBoundary
from qwright.graph.walk import all_graphs, all_nodes, label
from qwright.report import Change, Decline, Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import ANY_NODE, INITIALIZER, Rule
from qwright.targets import Target

FIRINGS_PER_NODE = 20  # far more than any model needs; two rules that undo each other stop here


@dataclass
class History:
    """What happened, in order."""

    fired: list[Rule] = field(default_factory=list)
    declined: dict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))
    boundaries: list[QuantBoundary] = field(default_factory=list)
    settled: bool = False
    wanted_opsets: dict[str, int] = field(default_factory=dict)  # for lack of which rules declined
    offers: dict[str, None] = field(default_factory=dict)  # of rules that wait for --allow

    def promise(self) -> Fidelity:
        """The weakest promise of any rule that fired."""
        classes = {Fidelity.EXACT} | {rule.fidelity for rule in self.fired}
        return max(classes, key=list(Fidelity).index)

    def opset_for(self, rules: Iterable[str]) -> int:
        """The opset at which these rules would not have declined for an older one, or 0."""
        return max((self.wanted_opsets.get(name, 0) for name in rules), default=0)

    def changes(self) -> list[Change]:
        counts = Counter((rule.name, rule.fidelity) for rule in self.fired)
        return [Change(*rule, count) for rule, count in counts.most_common()]

    def declines(self) -> list[Decline]:
        return [Decline(*key, nodes) for key, nodes in self.declined.items()]


@collector_paused()
def rewrite(
    model: ir.Model, rules: Sequence[Rule], target: Target, limit: int | None = None
) -> History:
    """Edit `model` in place. The order is fixed, so `limit` replays the first firings of a run."""
    if limit is None:
        size = sum(len(graph) + len(graph.initializers) for graph in all_graphs(model))
        limit = FIRINGS_PER_NODE * (size + 10)
    driver = _Driver(Editor(model, target), rules, limit)
    history = driver.history
    # An edit requeues its neighbours. The last sweep proves that nothing farther off was enabled,
    # and leaves only the declines that hold for the final graph.
    while not history.settled and len(history.fired) < limit:
        before = len(history.fired)
        driver.sweep()
        history.settled = len(history.fired) == before
    return history


class _Driver:
    def __init__(self, edit: Editor, rules: Sequence[Rule], limit: int) -> None:
        self.history = History(boundaries=edit.boundaries)
        self._edit = edit
        self._limit = limit
        self._waiting = [rule for rule in rules if rule.waits]
        rules = [rule for rule in rules if not rule.waits]
        self._for_any = [rule for rule in rules if ANY_NODE in rule.roots]
        self._by_root = {
            root: [
                rule
                for rule in rules
                if root in rule.roots or (ANY_NODE in rule.roots and root != INITIALIZER)
            ]
            for root in {INITIALIZER} | {root for rule in rules for root in rule.roots}
        }

    def sweep(self) -> None:
        fired = self.history.fired
        before = len(fired)
        self._edit.refresh()
        self.history.declined.clear()
        self.history.offers.clear()
        self._work_off_queue()
        for rule in self._waiting:
            if len(fired) == before:
                self._try_everywhere(rule)
        self._edit.flush()

    def _try_everywhere(self, rule: Rule) -> None:
        for node in [node for node in all_nodes(self._edit.model) if operator(node) in rule.roots]:
            if not self._edit.is_erased(node):
                self._try([rule], node)

    def _work_off_queue(self) -> None:
        edit = self._edit
        for graph in all_graphs(edit.model):
            for value in list(graph.initializers.values()):
                if value.is_initializer():
                    self._try(self._by_root[INITIALIZER], value)
        edit.touched.clear()
        queue = deque(all_nodes(edit.model))
        queued = set(queue)
        while queue:
            node = queue.popleft()
            queued.remove(node)
            if edit.is_erased(node):
                continue
            self._try(self._by_root.get(operator(node), self._for_any), node)
            for neighbour in edit.touched:
                if neighbour not in queued:
                    queued.add(neighbour)
                    queue.append(neighbour)
            edit.touched.clear()

    def _try(self, rules: Iterable[Rule], root: ir.Node | ir.Value) -> None:
        if len(self.history.fired) >= self._limit:
            return
        edits = self._edit.edits
        for rule in rules:
            declined = rule.apply(root, self._edit)
            if self._edit.edits != edits:
                self._edit.pass_names_on()
                self.history.fired.append(rule)
                return
            if declined is not None:
                name = label(root) if isinstance(root, ir.Node) else str(root.name)
                self.history.declined[rule.name, declined.reason].append(name)
                wanted = max(self.history.opset_for([rule.name]), declined.opset)
                self.history.wanted_opsets[rule.name] = wanted
                if declined.is_offer:
                    self.history.offers[declined.reason] = None
