"""int8 from first plan to edited model."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qwright.graph.store import WeightStore
from qwright.quantization.int8.calibrate import calibrate
from qwright.quantization.int8.emit import emit
from qwright.quantization.int8.ranking import rank, table_noise
from qwright.quantization.int8.study import Study
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Plan, make_plan
from qwright.quantization.samples import Samples
from qwright.quantization.search.ranking import Lab, Raised, Ranking
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.quantization.weights import Roundings, smooth_in_float
from qwright.report import Change, Decline
from qwright.rewrite.editor import Editor


class Int8:
    def __init__(
        self,
        plan: Plan,
        model: ir.Model,
        settings: Settings,
        samples: Samples | None,
        scratch: Path,
        store: WeightStore,
    ) -> None:
        self._plan, self._model, self._settings = plan, model, settings
        self._store, self._roundings = store, Roundings(settings, store)
        self._study = self._images = None
        if samples is not None:
            self._study = Study(plan, model, settings, samples, scratch)
            self._study.measure(settings.effort, scratch)
            self._plan, self._images = calibrate(plan, self._study, model.graph)

    def rank(self, lab: Lab) -> Ranking:
        plan, model, settings = self._plan, self._model, self._settings
        study = self._study or Study(plan, model, settings, lab.samples, lab.scratch)
        tables: dict[Layer, float] = {}
        with lab.probing():
            if not study.is_measured:
                study.measure("normal", lab.scratch)
            tables = table_noise(plan, model, settings, lab)
        without_data = None
        if settings.has_data and not settings.is_static_only:
            without_data = make_plan(model, replace(settings, has_data=False, calibration="search"))
        return rank(plan, study, tables, without_data, fits=settings.has_data)

    def carry_out(self, raised: Raised, twin: Twin) -> tuple[list[Change], list[Decline]]:
        choices = [choice for option in raised.values() for choice in option]
        plan = self._plan.with_choices(choices)
        if self._images is not None and choices:
            plan = replace(plan, outputs=self._images.outputs(plan, {c.layer for c in choices}))
        rounded = {twin[node]: w for node, w in self._roundings.of(plan.converted()).items()}
        told, plan = (plan.changes(), plan.declines()), plan.on(twin)
        edit = Editor(twin.model, self._settings.target)
        for choice in plan.choices:
            if choice.refusal is not None:
                smooth_in_float(choice, edit, self._store)
        emit(plan, rounded, edit)
        return told
