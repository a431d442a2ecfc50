"""The cheapest way to part a directed graph's source from its sink (Dinic's algorithm)."""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Hashable

NEVER = 10**24  # a cost that no cut pays


class Network:
    def __init__(self) -> None:
        self._spare: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def link(self, tail: Hashable, head: Hashable, cost: int) -> None:
        """Add a cost that is paid if `tail` ends up with the source and `head` with the sink."""
        if tail != head:
            self._spare[tail][head] = self._spare[tail].get(head, 0) + cost
            self._spare[head].setdefault(tail, 0)

    def link_all(self, members: Collection[Hashable], cost: int) -> None:
        """Add a cost that is paid once unless they all end up on one side."""
        if len(members) <= 2:
            for tail, head in itertools.permutations(members, 2):
                self.link(tail, head, cost)
            return
        some_with_source, some_with_sink = object(), object()
        self.link(some_with_source, some_with_sink, cost)
        for member in members:
            self.link(member, some_with_source, NEVER)
            self.link(some_with_sink, member, NEVER)

    def source_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """Return the source's side of a minimum cut, the smallest if there are several."""
        while sink in (levels := self._levels(source, sink)):
            self._saturate(source, sink, levels)
        return set(levels)

    def _levels(self, source: Hashable, sink: Hashable) -> dict[Hashable, int]:
        levels, queue = {source: 0}, deque([source])
        while queue and sink not in levels:
            tail = queue.popleft()
            for head, spare in self._spare[tail].items():
                if spare and head not in levels:
                    levels[head] = levels[tail] + 1
                    queue.append(head)
        return levels

    def _saturate(self, source: Hashable, sink: Hashable, levels: dict[Hashable, int]) -> None:
        spare = self._spare
        untried = {
            tail: [head for head in spare[tail] if levels.get(head) == level + 1]
            for tail, level in levels.items()
        }
        path = [source]
        while path:
            tail = path[-1]
            if tail == sink:
                steps = list(itertools.pairwise(path))
                flow = min(spare[a][b] for a, b in steps)
                for a, b in steps:
                    spare[a][b] -= flow
                    spare[b][a] += flow
                path = [source]
            elif not untried[tail]:
                path.pop()
                if path:
                    untried[path[-1]].pop()
            elif spare[tail][untried[tail][-1]]:
                path.append(untried[tail][-1])
            else:
                untried[tail].pop()
