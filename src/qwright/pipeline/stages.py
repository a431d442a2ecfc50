"""Run lossy rules apart from the others, so that each kind is held to its own promise."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.report import Fidelity, Status, progress
from qwright.rewrite.driver import History, rewrite
from qwright.rewrite.rule import Rule
from qwright.targets import Target
from qwright.verification.verify import Verdict

_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Stage:
    job: Job  # whose original is the model as this stage found it
    rules: Sequence[Rule]
    target: Target
    history: History


def run_stages(job: Job, rules: Sequence[Rule], target: Target) -> tuple[list[Stage], History]:
    """Edit `job.model`. Returns the stages that changed it, and the history of them all.

    Lossy rules go first, while Q and DQ are still where their quantizer put them, and again
    whenever the others may have made way for them. The interface changes last.
    """
    lossy = [rule for rule in rules if rule.fidelity is Fidelity.LOSSY]
    last = [rule for rule in rules if rule.changes_interface]
    safe = [rule for rule in rules if rule not in (*lossy, *last)]
    stages: list[Stage] = []
    latest: dict[int, History] = {}

    def run(group: list[Rule]) -> bool:
        if not group:
            return False
        start = job.from_here() if stages else job
        latest[id(group)] = history = rewrite(job.model, group, target)
        if history.fired:
            stages.append(Stage(start, group, target, history))
        return bool(history.fired)

    run(lossy)
    for _ in range(_MOST_ROUNDS):
        if not (run(safe) and run(lossy)):
            break
    if last:  # with the exact rules, to tidy up after it
        run([*last, *(rule for rule in safe if rule.fidelity is Fidelity.EXACT)])
    whole = History(settled=all(history.settled for history in latest.values()))
    for stage in stages:
        whole.fired += stage.history.fired
        whole.boundaries += stage.history.boundaries
    for history in latest.values():
        whole.declined.update(history.declined)
        whole.offers |= history.offers
    return stages, whole


def verify_stages(job: Job, stages: Sequence[Stage], draft: Draft) -> Verdict:
    """Each exact or rounding stage against the model before it; lossy ones from end to end."""
    verdicts = []
    for index, stage in enumerate(stages):
        promise = stage.history.promise()
        if promise is not Fidelity.LOSSY:
            is_last = index == len(stages) - 1
            result = draft if is_last else job.draft(stages[index + 1].job.source.skeleton)
            verdicts.append(verdict := stage.job.verify(result, promise))
            if verdict.record.status is Status.FAILED:
                verdict.record.broken_by = _first_to_fail(stage)
                return verdict
    if len(verdicts) == len(stages) > 0:
        main = verdicts[0]
    else:
        verdicts.append(main := job.verify(draft, Fidelity.LOSSY if stages else Fidelity.EXACT))
        if main.record.status is Status.FAILED:
            lossy = (s for s in stages if s.history.promise() is Fidelity.LOSSY)
            main.record.broken_by = next(filter(None, map(_first_to_fail, lossy)), None)
    main.warnings = list(dict.fromkeys(text for v in verdicts for text in v.warnings))
    main.notes = list(dict.fromkeys(text for v in verdicts for text in v.notes))
    return main


def _first_to_fail(stage: Stage) -> str | None:
    """Replay ever shorter or longer beginnings of a stage, to find the edit that broke it."""
    job, fired = stage.job, stage.history.fired

    def fails(firings: int) -> bool:
        progress(f"Looking for the rule that broke it, after {firings} of {len(fired)}")
        model = job.load()
        history = rewrite(model, stage.rules, stage.target, limit=firings)
        draft = job.draft(Skeleton.of(model), history.boundaries)
        verdict = job.verify(draft, history.promise())
        draft.discard()
        return verdict.record.status is Status.FAILED

    firings = bisect.bisect_left(range(len(fired) + 1), True, key=fails)
    return fired[firings - 1].name if 0 < firings <= len(fired) else None
