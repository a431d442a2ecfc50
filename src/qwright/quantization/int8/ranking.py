"""The finer ways to run each int8 layer, with the noise and the time that a study foresees."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import required
from qwright.quantization.candidates import Candidate, candidates
from qwright.quantization.int8.calibrate import around, treated
from qwright.quantization.int8.study import Study, best
from qwright.quantization.layers import Layer
from qwright.quantization.observe import observe
from qwright.quantization.plan import NEEDS_DATA, Choice, Plan, observable_layers
from qwright.quantization.search.ranking import Lab, Link, Offer, Ranking
from qwright.quantization.sensitivity import output_loss
from qwright.quantization.settings import Settings
from qwright.quantization.sites import Site
from qwright.targets import Scheme

_TABLE_SAMPLES = 4
WITHOUT_DATA, FLOAT_ARITHMETIC = "the plan without data", "int8 weights with float arithmetic"


def rank(
    plan: Plan,
    study: Study,
    tables: Mapping[Layer, float],
    without_data: Plan | None,
    *,
    fits: bool,
) -> Ranking:
    """An option is a list of choices. Unless it `fits`, none of them depends on the samples."""
    estimates = _Estimates(study, tables)
    groups, offers = _groups(plan, study), dict[Hashable, list[Offer]]()
    plain = {c.layer: _without_data(c) for c in (without_data.choices if without_data else ())}
    alternatives: dict[str, dict[Hashable, Offer]] = defaultdict(dict)
    for choices in groups:
        options, unit = [choices], choices[0].layer.node
        if plain:
            alternatives[WITHOUT_DATA][unit] = estimates.offer([plain[c.layer] for c in choices])
        site = estimates.site_of(choices[0].layer)
        if fits and site and not site.is_image and len(site.readers) == len(choices):
            others = study.budget.costs(site, study.found[site])
            options += [
                [treated(choice, site, candidate, study) for choice in choices]
                for candidate in others
                if candidate.scheme is not Scheme.INT8_WEIGHT
            ]
        if any(map(_multiplies_codes, choices)):
            options.append(
                [c.in_float(keeps_codes=True) if _multiplies_codes(c) else c for c in choices]
            )
            alternatives[FLOAT_ARITHMETIC][unit] = estimates.offer(options[-1])
        options.append([choice.in_float() for choice in choices])
        offers[unit] = list(map(estimates.offer, options))
    on_codes = {site.writer for site in study.images}
    links = [
        Link(
            nodes,
            study.sensitivity[site] * _chosen_image(site, study).input_error,
            study.budget.crossing(site),
            meets_float=site.writer is None or not on_codes.issuperset(site.value.consumers()),
        )
        for site in study.images
        if site in study.found and (nodes := around(site))
    ]
    return Ranking(offers, links, alternatives)


def _without_data(choice: Choice) -> Choice:
    """The report must not ask for the data that was given."""
    return choice.in_float() if choice.refusal == NEEDS_DATA else choice


def table_noise(plan: Plan, model: ir.Model, settings: Settings, lab: Lab) -> dict[Layer, float]:
    """The rows that a lookup gives are probed on one grid, which a table's own steps replace."""
    tables = [c.layer for c in plan.converted() if c.scheme is Scheme.INT8_TABLE]
    sites = {
        Site(x.node.outputs[0], is_image=False, is_shared=True, dtype=x.weight.dtype): x
        for x in observable_layers(model, tables)
        if x.weight is not None
    }
    few = lab.samples.spread(_TABLE_SAMPLES)
    if sites:
        observe(model, list(sites), [], few, lab.scratch)
    probes = {
        site: best(candidates(site, settings, may_smooth=False), Scheme.STATIC_INT8)
        for site in sites
        if site.fitted.rows
    }
    measured = output_loss(model, probes, few, settings.target, lab.scratch)
    return {
        sites[site]: noise * _row_error(sites[site]) / (probes[site].input_error or 1)
        for site, noise in measured.items()
    }


def _row_error(table: Layer) -> float:
    matrix = table.matrix()
    steps = np.maximum(matrix.max(axis=0), -matrix.min(axis=0)) / 127
    return float(np.square(steps, dtype=float).mean()) / 12 * len(matrix)


def _multiplies_codes(choice: Choice) -> bool:
    return choice.refusal is None and choice.scheme in (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)


def _chosen_image(site: Site, study: Study) -> Candidate:
    return best(study.found[site], Scheme.STATIC_INT8)


def _groups(plan: Plan, study: Study) -> Iterator[list[Choice]]:
    """Products that share an input or a weight change together. A convolution stands alone."""
    inputs = {layer: site for site in study.products for layer in site.readers}
    members: dict[Hashable, list[Choice]] = defaultdict(list)

    def ties(choice: Choice) -> tuple[Hashable, Hashable]:
        layer = choice.layer
        return layer.node if layer.kernel else layer.stored, inputs.get(layer, layer.node)

    for choice in plan.converted():
        for tie in ties(choice):
            members[tie].append(choice)
    seen: set[Choice] = set()
    for first in plan.converted():
        group = [first] * (first not in seen)
        seen.add(first)
        for choice in group:  # which grows
            for tie in ties(choice):
                group += [
                    other for other in dict.fromkeys(members.pop(tie, ())) if other not in seen
                ]
                seen.update(group)
        if group:
            yield group


class _Estimates:
    def __init__(self, study: Study, tables: Mapping[Layer, float]) -> None:
        self._study, self._tables = study, tables
        sites = {site.value: site.decider for site in study.images}
        self._sites = {layer: sites[required(layer.node)] for layer in study.convolutions}
        self._sites |= {layer: site for site in study.products for layer in site.readers}
        known = [study.sensitivity[s] * min(c.error for c in own) for s, own in study.found.items()]
        self._typical = statistics.median(known or [1])  # for a layer that was not observed

    def site_of(self, layer: Layer) -> Site | None:
        site = self._sites.get(layer)
        return site if site in self._study.found else None

    def offer(self, choices: Sequence[Choice]) -> Offer:
        first = choices[0]
        return Offer(
            choices,
            sum(self._noise(choice) for choice in choices if choice.refusal is None),
            sum(map(self._time, choices)),
            sum({choice.layer.stored: choice.nbytes for choice in choices}.values()),
            is_float=first.refusal is not None,
            is_coarse=bool(first.layer.kernel) and _multiplies_codes(first),
        )

    def _candidate(self, choice: Choice, site: Site) -> Candidate:
        if site.is_image:
            return _chosen_image(site, self._study)
        alike = [c for c in self._study.found[site] if c.scheme is choice.scheme]
        return min(alike, key=lambda c: (c.smoothing is None) != (choice.smoothing is None))

    def _noise(self, choice: Choice) -> float:
        """An image's own noise is that of its link."""
        if (site := self.site_of(choice.layer)) is None:
            return self._tables.get(choice.layer, self._typical * (1 + _multiplies_codes(choice)))
        candidate = self._candidate(choice, site)
        error = candidate.weight_error if site.is_image else candidate.error
        return self._study.sensitivity[site] * error / max(1, len(site.readers))

    def _time(self, choice: Choice) -> float:
        budget, site = self._study.budget, self.site_of(choice.layer)
        time = budget.time([choice.layer.node], in_float=not _multiplies_codes(choice))
        if site is None or site.is_image or not _multiplies_codes(choice):
            return time
        passes = budget.costs(site, [self._candidate(choice, site)])
        return time + sum(passes.values()) / len(site.readers)
