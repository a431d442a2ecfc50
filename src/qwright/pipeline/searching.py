"""Choose among a format's plans: for the user's goal, or to repair a default under its floor."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from qwright.pipeline.trials import Outcome, Trials
from qwright.quantization.allocation.climbing import lowest_rung
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ladder import BOTH, Budget, Ladder, Rung
from qwright.quantization.allocation.ranking import Ranking
from qwright.report import SearchReport, Trial, counted, progress
from qwright.verification.bar import Bar, Requirement
from qwright.verification.estimates import Estimate, decibels
from qwright.verification.judge import Measurement

_BENEFIT_DB = 2  # of the doubt, for the default plan, which no search has picked for its luck
_REJECTED_DB = 2.0  # whatever the held-back samples show, so that they steer nothing
_NEAR = 0.05  # of float's time or size. Between two plans so near, accuracy decides.
_MOST_LUCK = 0.26  # of the noise: 1 dB
_MUCH_BIGGER = 1.5
_AS_FAST = 1.02  # of float's time, by the target's table


@dataclass(frozen=True)
class _Tried:
    outcome: Outcome
    rung: Rung
    name: str | None = None


@dataclass
class Search:
    """The held-back samples have no say in what the plans are. They can only reject one."""

    goal: Goal
    bar: Bar
    rank: Callable[[], Ranking]
    trials: Trials
    warnings: list[str]
    notes: list[str]
    _tried: list[_Tried] = field(default_factory=list)

    def run(self) -> tuple[Outcome, SearchReport | None]:
        """Return the plan that clears the bar or else the nearest, and a report of any search."""
        goal, default = self.goal, self.trials.outcome_of({})
        wants_accuracy = goal.has_bar or goal.max_bytes is None
        if not self._fits(default) or (wants_accuracy and self._is_good(default, _BENEFIT_DB)):
            return default, None
        progress("Ranking the layers")
        ranking, chosen = self.rank(), None
        orders = [goal.prefer] * goal.has_bar + ["size"] * (goal.max_bytes is not None)
        for prefer in dict.fromkeys(orders or [BOTH]):
            if chosen is None:
                ladder = self._ladder(ranking, prefer, default)
                self._tried = self._tried or [_Tried(default, ladder.rungs[0])]
                chosen = self._best_of(ladder, default) if wants_accuracy else self._top(ladder)
        chosen = chosen or self._nearest()
        self._say_what_was_rejected()
        if not goal.is_set and chosen.nbytes > _MUCH_BIGGER * default.nbytes:
            self.warnings.append(
                f"The repair made the result {chosen.nbytes / default.nbytes:.1f} times the size of"
                " the default plan. A low --min-sqnr or --min-agreement accepts more error."
            )
        return chosen, self._report(chosen)

    def _ladder(self, ranking: Ranking, prefer: str, default: Outcome) -> Ladder:
        """Sizes are foreseen only roughly, so the top rung is built to see that it fits."""
        if (most := self.goal.max_bytes) is None:
            return Ladder(ranking, Budget(prefer))
        ladder = Ladder(ranking, Budget(prefer, nbytes=most - default.nbytes))
        while (top := len(ladder.rungs) - 1) and (
            excess := self.trials.size_of(ladder.upgrades(top)) - most
        ) > 0:
            ladder = Ladder(ranking, Budget(prefer, nbytes=ladder.rungs[top].growth - excess))
        return ladder

    def _try(self, ladder: Ladder, index: int) -> _Tried:
        tried = _Tried(self.trials.outcome_of(ladder.upgrades(index)), ladder.rungs[index])
        self._tried.append(tried)
        return tried

    def _top(self, ladder: Ladder) -> Outcome:
        """Return the most accurate plan that fits."""
        if top := len(ladder.rungs) - 1:
            self._try(ladder, top)
        return min((tried.outcome for tried in self._tried), key=lambda outcome: outcome.loss)

    def _best_of(self, ladder: Ladder, default: Outcome) -> Outcome | None:
        """Return the cheapest good plan: the lowest such rung, or a standing candidate."""
        best, room = (
            self._climb(ladder, default),
            (self.goal.max_bytes or math.inf) - default.nbytes,
        )
        for name, rung in sorted(ladder.alternatives.items(), key=lambda x: self._price(x[1])):
            is_near = best is None or self._price(rung, -_NEAR) < self._price(best.rung)
            if is_near and rung.growth <= room and all(t.name != name for t in self._tried):
                outcome = self.trials.outcome_of({unit: new.choices for unit, new in rung.move})
                self._tried.append(_Tried(outcome, rung, name))
                is_cheaper = best is None or self._price(rung, _NEAR) < self._price(best.rung)
                if self._is_good(outcome) and (
                    is_cheaper or (best and outcome.loss < best.outcome.loss)
                ):
                    best = self._tried[-1]
        return best.outcome if best else None

    def _climb(self, ladder: Ladder, default: Outcome) -> _Tried | None:
        @functools.cache
        def tried(index: int) -> _Tried:
            return self._try(ladder, index) if index else _Tried(default, ladder.rungs[0])

        index = lowest_rung(ladder.rungs, lambda i: self._shortfall(tried(i).outcome))
        if index is None:
            return None
        if self._price(ladder.rungs[index])[0]:
            later = range(index + 1, len(ladder.rungs))
            faster = next((i for i in later if not self._price(ladder.rungs[i])[0]), None)
            if faster is not None and self._is_good(tried(faster).outcome):
                return tried(faster)
        return tried(index)

    def _price(self, rung: Rung, surcharge: float = 0) -> tuple[bool, float]:
        """A repair that is slower than float comes after all others."""
        return not self.goal.is_set and rung.time_share > _AS_FAST, rung.cost + surcharge

    def _requirements(self, measured: Measurement | None) -> list[Requirement]:
        return [] if measured is None else list(self.bar.requirements(measured))

    def _rejections(self, outcome: Outcome) -> list[Requirement]:
        return [each for each in self._requirements(outcome.held_back) if each.rejects]

    def _shortfall(self, outcome: Outcome, benefit_db: float = 0) -> float:
        """Return the dB that a plan lacks: 0 or less if it is good."""
        if not self._is_sound(outcome):
            return math.inf
        lacks = [_REJECTED_DB] * bool(self._rejections(outcome))
        if (least := self.goal.min_sqnr) is not None and not benefit_db:
            lacks += [_REJECTED_DB] * bool(_lowest_db(outcome.held_back, _past_luck) < least)
        for each in () if self.trials.may_only_reject else self._requirements(outcome.fitted):
            lacks.append(each.shortfall(each.cautious) - benefit_db)
            lacks += [each.shortfall(each.error.value)] * each.rejects
        return max(lacks, default=-math.inf)

    def _is_sound(self, outcome: Outcome) -> bool:
        """Return whether a plan fits, runs, breaks no output and has the user's metric."""
        least = self.goal.min_metric
        return (
            self._fits(outcome)
            and (least is None or (outcome.metric or 0) >= least)
            and all(m is not None and not m.is_broken for m in (outcome.fitted, outcome.held_back))
        )

    def _fits(self, outcome: Outcome) -> bool:
        return self.goal.max_bytes is None or outcome.nbytes <= self.goal.max_bytes

    def _is_good(self, outcome: Outcome, benefit_db: float = 0) -> bool:
        return self._shortfall(outcome, benefit_db) <= 0

    def _nearest(self) -> Outcome:
        """One that only the held-back samples pass is still what verification asks for."""
        tried = [each.outcome for each in self._tried if self._fits(each.outcome)]
        if not (passing := [o for o in tried if self._is_sound(o) and not self._rejections(o)]):
            return max(tried, key=lambda o: (o.metric or 0, -o.loss))
        best = min(passing, key=self._shortfall)
        for each in self._requirements(best.fitted):
            if each.cautious > each.limit:
                self.warnings.append(
                    "The result passes on the held-back samples, but the others suggest that"
                    f" {each.subject} only {each.figure(each.cautious)} on new data, and no plan"
                    " does better."
                )
                break
        return best

    def _say_what_was_rejected(self) -> None:
        def passes_when_fitted(outcome: Outcome) -> bool:
            own = self._requirements(outcome.fitted)
            return self.trials.may_only_reject or all(each.cautious <= each.limit for each in own)

        outcomes = (each.outcome for each in self._tried)
        if count := sum(bool(self._rejections(o)) and passes_when_fitted(o) for o in outcomes):
            self.notes.append(
                f"The samples that judge rejected {counted(count, 'plan')}, so their figures for"
                " the chosen one may be a little high."
            )

    def _report(self, chosen: Outcome) -> SearchReport:
        goal, trials = (
            self.goal,
            [self._trial(each, each.outcome is chosen) for each in self._tried],
        )
        bars = goal.min_sqnr, goal.min_metric, goal.max_bytes
        repairs = None if goal.is_set else self._fault_of(self._tried[0].outcome)
        count = self.trials.sample_count
        return SearchReport(*bars, goal.prefer, count, trials, goal.min_agreement, repairs)

    def _trial(self, tried: _Tried, is_chosen: bool) -> Trial:
        outcome, fitted = tried.outcome, tried.outcome.fitted
        found = fitted.disagreement if fitted else None
        return Trial(
            len(outcome.upgrades),
            outcome.nbytes,
            tried.rung.time_share,
            min(
                _lowest_db(fitted, lambda x: x.cautious), _lowest_db(outcome.held_back, _past_luck)
            ),
            outcome.metric,
            self.trials.latency_of(outcome) if self.goal.is_set else None,
            self._is_good(outcome) if self.goal.has_bar or not self.goal.is_set else True,
            is_chosen,
            1 - found.value if found else None,
            fitted.task.loss(fitted.scores).value if fitted and fitted.scores else None,
            tried.name,
        )

    def _fault_of(self, default: Outcome) -> str:
        if not self._is_sound(default):
            return "it breaks an output"
        own = [each for each in self._requirements(default.fitted) if each.cautious > each.limit]
        for each in (*(each for each in own if not each.is_met), *self._rejections(default)):
            return each.complaint()
        first = own[0]
        likely, bound = first.figure(first.cautious), first.bound(first.limit)
        return f"on new data {first.subject} perhaps {likely}, {first.side} {bound}"


def _lowest_db(measured: Measurement | None, noise_of: Callable[[Estimate], float]) -> float:
    if measured is None:
        return -math.inf
    return decibels(max((noise_of(output.noise) for output in measured.amounts), default=0))


def _past_luck(noise: Estimate) -> float:
    """The first of several plans that just passes on a few samples has often had luck."""
    return noise.value + min(2 * noise.standard_error, _MOST_LUCK * noise.value)


def missed(goal: Goal, outcome: Outcome | None, nbytes: int) -> str | None:
    """Return the failures that verification does not know to check."""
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
    advice = (
        "To accept that, give a lower --min-sqnr or --min-agreement."
        if record.repairs
        else "Ask for less."
    )
    return f"That is the best of {plans}, up to the finest that {limit}. {advice}"
