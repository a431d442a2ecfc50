"""Verify the steps' result once, against the original, at the weakest of their promises."""

import re
from collections import defaultdict

from qwright.graph.boundary import CastBoundary
from qwright.graph.dtypes import holds_all_of
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.recipes.chain import Chain
from qwright.pipeline.sampling import split
from qwright.report import Fidelity, Status
from qwright.verification.bar import LOW_SQNR_DB, Bar
from qwright.verification.misfits import judge_fit
from qwright.verification.verify import Verdict

_APART_NOTE = (
    "The result is further from the original than rounding explains, but each step passed its own"
    " check. So the error was measured, as for a lossy change."
)


def bar_of(chain: Chain, min_sqnr: float | None, min_agreement: float | None) -> Bar:
    """A step that may go under the usual floors takes the whole with it."""
    steps = [taken.step for taken in chain.taken]
    if min_sqnr is None:
        bars = (step.min_sqnr for step in steps)
        min_sqnr = min((x for x in bars if x is not None and x < LOW_SQNR_DB), default=None)
    if min_agreement is None:
        shares = (step.min_agreement for step in steps)
        min_agreement = min((x for x in shares if x is not None), default=None)
    names = (change.rule for taken in chain.taken for change in taken.report.changes)
    bits = min((int(name[3]) for name in names if re.match("int[24]-", name)), default=8)
    return Bar(min_sqnr, min_agreement, bits=bits)


def judge(chain: Chain, draft: Draft, bar: Bar) -> Verdict:
    job, promise, min_sqnr = chain.job, _promise(chain), bar.min_sqnr
    if chain.eval_data is not None:
        job.data = chain.eval_data
    elif job.data is not None and any(taken.step.calibrates for taken in chain.taken):
        job.data = split(job.data, None, job.signature)[1]
    if promise is Fidelity.LOSSY:
        return _measure(chain, draft, bar)
    verdict = job.verify(draft, promise)
    record = verdict.record
    if record.status is Status.FAILED:
        # This names the rule at fault. If there is none, a quantizer has magnified a rounding,
        # which cannot be traced across a change of interface.
        chain.verify_each()
        verdict = _measure(chain, draft, bar)
        verdict.notes.append(_APART_NOTE)
    elif min_sqnr is not None and (
        record.unchecked or not all(error.sqnr_db >= min_sqnr for error in record.outputs)
    ):
        verdict = _measure(chain, draft, bar)  # the only check that knows of a bar
    return verdict


def _promise(chain: Chain) -> Fidelity:
    made = [change.fidelity for taken in chain.taken for change in taken.report.changes]
    if _opset(chain.state.model) != _opset(chain.job.source.skeleton):  # which has other kernels
        made.append(Fidelity.ROUNDING)
    return max(made, key=list(Fidelity).index, default=Fidelity.EXACT)


def _opset(model: Skeleton) -> list[int]:
    return [entry.version for entry in model.proto.opset_import if entry.domain in ("", "ai.onnx")]


def _measure(chain: Chain, draft: Draft, bar: Bar) -> Verdict:
    verdict = chain.job.verify(draft, Fidelity.LOSSY, bar)
    _judge_casts(chain, verdict)
    return verdict


def _judge_casts(chain: Chain, verdict: Verdict) -> None:
    """As `cast-io` does. Once values are codes, the original's say nothing of their range."""
    narrowed = defaultdict(list)
    for crossing in chain.crossings:
        for link in crossing.links:
            if not isinstance(link, CastBoundary):
                break
            if not holds_all_of(link.after, link.before):
                narrowed[link.after].append(link)
    if (reference := chain.job.reference(optimized=True)).feeds:
        for dtype, links in narrowed.items():
            inputs, outputs = ([x.name for x in links if x.is_input is s] for s in (True, False))
            judge_fit(verdict, reference, inputs, outputs, dtype)
