"""Take a recipe's steps, and deliver what comes of them."""

from qwright.graph.cache import Cache
from qwright.graph.encode import SidecarLayout
from qwright.graph.load import open_model
from qwright.graph.save import Draft, check_destination
from qwright.pipeline.checking import check_result
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.job import start
from qwright.pipeline.recipes.chain import Chain, State
from qwright.pipeline.recipes.judging import bar_of, judge
from qwright.pipeline.recipes.recipe import Recipe, blaming
from qwright.pipeline.recipes.reports import merge_into
from qwright.pipeline.recipes.reuse import WholeRun
from qwright.pipeline.recipes.steps import Step, options_of, read_steps, settle_dims
from qwright.pipeline.result import Result
from qwright.pipeline.timing import time_result
from qwright.pipeline.workload import set_sizes
from qwright.report import Fidelity
from qwright.targets import target_named
from qwright.verification.bar import LOW_SQNR_DB

_WAY_OUT = "Leave sensitive tensors out with 'keep' or 'match', or set another bar with 'min-sqnr'."
_WORKFLOW_WAY_OUT = (
    "Leave sensitive nodes out with nodes_to_exclude or node_block_list, or use --no-verify."
)


def execute(recipe: Recipe, cache: Cache | None, whole: WholeRun | None) -> Result:
    document = recipe.document
    steps = read_steps(recipe)
    deployment = _deployment(recipe, steps)
    steps = [
        x.aiming_at(document.min_agreement).with_options({"state": document.state}) for x in steps
    ]
    steps, warnings = _with_dims_settled(steps, recipe)
    # Samples are fitted once, to the result's sizes, so that all steps hold back the same ones.
    dim = {name: size for step in steps for name, size in step.dim.items()}
    options = options_of(document)
    task = document.task or next(filter(None, (s.options.get("task") for s in steps)), None)
    with start(document.model, recipe.output, recipe.data, dim, options=options, task=task) as job:
        check_destination(recipe.output, job.source, [recipe.sidecar_name])
        eval_data = job.read(recipe.eval_data, options, "--eval-data")
        sizes = {name: size for step in steps for name, size in step.latency_at.items()}
        with blaming(f"{recipe.path}, key 'latency-at'"):
            is_timed = document.verify and deployment.is_timed
            set_sizes(job, sizes, is_timed=is_timed, fixed_by="a step's 'dim'")
        accepts_ruin = document.min_sqnr is not None and document.min_sqnr < LOW_SQNR_DB
        repairs = document.verify and not accepts_ruin and bool(job.data or eval_data)
        chain = Chain(job, cache, State(job.source.skeleton), warnings, eval_data, repairs)
        for step in steps:
            with blaming(f"{recipe.path}, {step}"):
                chain.take(step)
        draft = _draft(chain, recipe)
        bar = bar_of(chain, document.min_sqnr, document.min_agreement)
        verdict = judge(chain, draft, bar) if document.verify else None
        targets = [taken.report.target for taken in reversed(chain.taken)]
        target = next(filter(None, targets), document.target)
        report = job.report("run", target, draft, verdict)
        if deployment.is_timed:
            time_result(job, report, draft)
        report.steps = chain.records
        merge_into(report, [taken.report for taken in chain.taken])
        report.warnings[:0] = chain.warnings
        if document.layers and report.verification.promise in (None, Fidelity.LOSSY):
            job.add_layers(report, draft.skeleton)
        way_out = _WORKFLOW_WAY_OUT if recipe.is_workflow else _WAY_OUT
        if target is not None:
            decides = document.verify and not deployment.verifies
            way_out = (
                check_result(job, draft, target_named(target), report, decides=decides) or way_out
            )
        draft = deployment.finish(job, draft, report, bar)
        if whole is not None and report.verification.failure is None:
            whole.keep(draft.written(), draft.sidecars, report)
        return job.deliver(draft, report, way_out)


def _deployment(recipe: Recipe, steps: list[Step]) -> Deployment:
    """For the target of the last step that has one."""
    document = recipe.document
    targets = [step.options.get("target") for step in reversed(steps)]
    with blaming(recipe.path):
        return Deployment.of(
            target_named(next(filter(None, targets), document.target or "onnx")),
            document.verify_on,
            verify=document.verify,
            precompile=document.precompile,
            soc=document.soc,
        )


def _with_dims_settled(steps: list[Step], recipe: Recipe) -> tuple[list[Step], list[str]]:
    """Find a dim that the model lacks before the first step, though only the last names it."""
    if not any(step.dim for step in steps):
        return steps, []
    model, settled, warnings = open_model(recipe.document.model).load(), [], []
    for step in steps:
        with blaming(f"{recipe.path}, {step}, key 'dim'"):
            kept, dropped = settle_dims(step, model)
        settled.append(kept)
        warnings += dropped
    return settled, warnings


def _draft(chain: Chain, recipe: Recipe) -> Draft:
    source, wanted = chain.job.source, recipe.document.external_data
    (folder := chain.job.scratch / "result").mkdir()
    draft = Draft(
        chain.state.model,
        folder / recipe.output.name,
        external=bool(source.sidecars or wanted.name) if wanted.enabled is None else wanted.enabled,
        boundaries=chain.crossings,
        layout=SidecarLayout(
            recipe.sidecar_name, wanted.size_threshold, wanted.attributes, wanted.one_file
        ),
    )
    check_destination(recipe.output, source, [path.name for path in draft.sidecars])
    return draft
