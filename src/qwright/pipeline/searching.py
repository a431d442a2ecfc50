"""Choose among a format's plans for `--min-sqnr`, `metric=` and `--max-size`."""

import functools
import math
from dataclasses import dataclass, field

from qwright.pipeline.trials import Outcome, Trials
from qwright.quantization.search.climbing import lowest_rung
from qwright.quantization.search.goal import Goal
from qwright.quantization.search.ladder import Ladder
from qwright.quantization.search.ranking import Format, Lab, Ranking
from qwright.report import SearchReport, Trial, counted, progress

_BENEFIT_DB = 2  # of the doubt, for the default plan, which no search has picked for its luck


@dataclass
class Search:
    """The held-back samples have no say in the order of the steps. They can only reject a plan."""

    goal: Goal
    form: Format
    trials: Trials
    lab: Lab
    warnings: list[str] = field(default_factory=list)
    _tried: list[tuple[Outcome, float]] = field(default_factory=list)  # each with its time share

    def run(self) -> tuple[Outcome, SearchReport | None]:
        """The plan that meets the goal or else the nearest, and a report if it took a search."""
        goal, default = self.goal, self.trials.outcome_of({})
        if not self._fits(default) or (goal.has_bar and self._is_good(default, _BENEFIT_DB)):
            return default, None
        progress("Ranking the layers")
        ranking, chosen = self.form.rank(self.lab), None
        orders = [goal.prefer] * goal.has_bar + ["size"] * (goal.max_bytes is not None)
        for prefer in dict.fromkeys(orders):
            if chosen is None:
                ladder = self._ladder(ranking, prefer, default)
                self._tried = self._tried or [(default, ladder.rungs[0].time_share)]
                chosen = self._climb(ladder, default)
        chosen = chosen or self._nearest()
        return chosen, self._report(chosen)

    def _ladder(self, ranking: Ranking, prefer: str, default: Outcome) -> Ladder:
        """Sizes are foreseen only roughly, so the top rung is built to see that it fits."""
        if (most := self.goal.max_bytes) is None:
            return Ladder(ranking, prefer)
        ladder = Ladder(ranking, prefer, most - default.nbytes)
        while (top := len(ladder.rungs) - 1) and (
            excess := self.trials.size_of(ladder.raised(top)) - most
        ) > 0:
            ladder = Ladder(ranking, prefer, ladder.rungs[top].growth - excess)
        return ladder

    def _climb(self, ladder: Ladder, default: Outcome) -> Outcome | None:
        @functools.cache
        def outcome(rung: int) -> Outcome:
            found = self.trials.outcome_of(ladder.raised(rung)) if rung else default
            if rung:
                self._tried.append((found, ladder.rungs[rung].time_share))
            return found

        def shortfall(rung: int) -> float:
            found = outcome(rung)
            return self._shortfall(found, found.judged_db) if self._fits(found) else math.inf

        if not self.goal.has_bar:
            return max(map(outcome, (0, len(ladder.rungs) - 1)), key=lambda o: o.score.sqnr_db)
        rung = lowest_rung(ladder.rungs, shortfall)
        return None if rung is None else outcome(rung)

    def _shortfall(self, outcome: Outcome, decibels: float) -> float:
        goal = self.goal
        if goal.min_metric is not None and not (outcome.metric or 0) >= goal.min_metric:
            return math.inf
        return -math.inf if goal.min_sqnr is None else goal.min_sqnr - decibels

    def _fits(self, outcome: Outcome) -> bool:
        return self.goal.max_bytes is None or outcome.nbytes <= self.goal.max_bytes

    def _is_good(self, outcome: Outcome, benefit_db: float = 0) -> bool:
        found = outcome.score
        decibels = min(found.sqnr_db, found.cautious_db + benefit_db, outcome.held_back_db)
        return self._fits(outcome) and self._shortfall(outcome, decibels) <= 0

    def _nearest(self) -> Outcome:
        """One that only the held-back samples pass is still what verification asks for."""
        tried = [outcome for outcome, _ in self._tried if self._fits(outcome)]
        if passing := [o for o in tried if self._shortfall(o, o.held_back_db) <= 0]:
            best = max(passing, key=lambda outcome: outcome.score.sqnr_db)
            if not self._is_good(best):
                self.warnings.append(
                    "The result passes on the held-back samples, but the others suggest as little"
                    f" as {best.score.cautious_db:.1f} dB on new data, and no plan does better."
                )
            return best
        return max(tried, key=lambda o: (o.metric or 0, o.held_back_db))

    def _report(self, chosen: Outcome) -> SearchReport:
        goal, trials = self.goal, []
        for outcome, time_share in self._tried:
            figures = outcome.judged_db, outcome.metric, outcome.latency_ms
            verdicts = self._is_good(outcome), outcome is chosen
            trials.append(
                Trial(len(outcome.raised), outcome.nbytes, time_share, *figures, *verdicts)
            )
        bars = goal.min_sqnr, goal.min_metric, goal.max_bytes
        return SearchReport(*bars, goal.prefer, self.trials.sample_count, trials)


def missed(goal: Goal, outcome: Outcome | None, nbytes: int) -> str | None:
    """What verification does not know to check."""
    if goal.max_bytes is not None and nbytes > goal.max_bytes:
        return f"the smallest plan takes {nbytes / 1e6:.4g} MB, over {goal.max_bytes / 1e6:g} MB"
    if goal.min_metric is None:
        return None
    if outcome is None or outcome.metric is None:
        return "the metric cannot be measured, since the original does not run here"
    if not outcome.metric >= goal.min_metric:
        return f"the metric is {outcome.metric:g}, under {goal.min_metric:g}"
    return None


def way_out_of(record: SearchReport) -> str:
    limit = "fits in --max-size" if record.max_bytes else "still quantizes anything"
    plans = counted(len(record.trials), "plan")
    return f"That is the best of {plans}, up to the finest that {limit}. Ask for less."
