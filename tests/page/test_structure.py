import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwright import report as r
from qwright.report.page.axes import axis_over, axis_within
from tests.page import reports
from tests.page.reports import HOSTILE, MARKUP, parsed, with_each


def page(report):
    return parsed(report.to_html())


def at(node, attribute):
    return float(node.attributes[attribute].rstrip("%"))


def test_the_verdict_leads_and_the_sections_follow_in_order():
    root = page(reports.full())
    assert [n.text for n in root.all() if n.tag in ("h1", "h2")][:2] == [
        "The logits have an SQNR of 24.3 dB.",
        "Before and after",
    ]
    wanted = ["Error along the depth", "Plans tried", "Ranges of the worst tensors", "Partitions"]
    wanted += ["Rules fired", "Rules declined"]
    assert [title for title in root.texts("h2") if title in wanted] == wanted
    verdict = root.all(".verdict")[0].text
    for fact in ("KL divergence 0.0123", "from the NPU simulator", "On the CPU: the lowest"):
        assert fact in verdict


@pytest.mark.parametrize(
    ("report", "sections"),
    [
        (reports.plain(), "Before and after, Outputs, Rules fired, Operators"),
        (reports.plain("compare"), "B against A, Outputs, Operators"),
        (
            reports.plain("check", check=reports.check(), verification=r.Verification("unchecked")),
            "Findings for cpu, Partitions, Contents, Operators",
        ),
        (
            replace(reports.shapes(), verification=r.Verification(r.Status.UNCHECKED)),
            "Inputs, Outputs, Assumptions, Where shapes are lost, Tensors, Operators",
        ),
    ],
)
def test_a_page_has_only_the_sections_of_its_report(report, sections):
    assert ", ".join(page(report).texts("h2")) == sections


def test_cards_say_which_way_each_figure_went():
    report = reports.full()
    report.before.prompt_tokens_per_second, report.after.prompt_tokens_per_second = 100, 80
    cards = {c.all("h3")[0].text: c.all(".big")[0].text for c in page(report).all(".card")[:4]}
    assert cards == {
        "Size": "3.2\xd7 smaller",
        "Prompt, tokens a second": "1.25\xd7 slower",
        "Perplexity": "3.5% higher",
        "Nodes": "21.1% more",
    }


def test_a_failure_gives_its_reason_first():
    record = r.Verification(r.Status.FAILED, failure="output y is off", broken_by="fuse")
    (verdict,) = page(reports.plain(verification=record)).all(".bad")
    assert verdict.texts("p")[0] == "Output y is off."
    assert "fuse" in verdict.text
    assert "No model was written" in verdict.text


def test_an_unverified_result_says_so():
    record = r.Verification(r.Status.UNCHECKED, unchecked=["Verification was turned off."])
    (header,) = page(reports.plain(verification=record)).all("header")
    assert header.texts("h1") == ["No output was checked."]
    assert "turned off" in header.text


def test_a_broken_output_is_the_verdict_of_a_comparison():
    report = reports.plain("compare")
    report.verification.outputs.append(r.OutputError("b", False, 90, 1, 0, new_non_finite=3))
    assert page(report).texts("h1") == ["An output has NaN or infinite values."]


@pytest.mark.parametrize("bad", [0, 1234, 1999])
def test_one_bad_layer_among_thousands_is_the_tallest_bar(bad):
    layers = replace(reports.layers(2000, bad=bad), worst=[])  # so that only the bars show it
    plot = page(reports.plain(layers=layers)).section("Error along the depth").all(".plot")[0]
    *_, second, tallest = sorted(plot.all(".own"), key=lambda bar: at(bar, "height"))
    assert at(tallest, "height") > 2 * at(second, "height")
    assert at(tallest, "x") == pytest.approx(bad / 20, abs=0.5)
    assert at(tallest, "width") > 0.3
    assert any(tip.startswith(f"Layer {bad + 1:,}: own 3.0 dB") for tip in plot.texts("title"))


def test_the_first_layer_to_give_nan_is_marked():
    layers = reports.layers(2000)
    for layer in layers.layers[777:]:
        layer.total_db = math.nan
    plot = page(reports.plain(layers=layers)).all(".plot")[0]
    (mark,) = (group for group in plot.all("g") if group.all(".cross"))
    assert mark.text.startswith("Layer 778:")


def test_keep_is_quoted_for_a_shell():
    layers = replace(reports.layers(3), keep="^it's$")
    assert page(reports.plain(layers=layers)).all(".advice")[0].texts("code") == [
        """--keep '^it'"'"'s$'"""
    ]


def changed(**fields):
    return [replace(trial, **fields) for trial in reports.search().trials]


@pytest.mark.parametrize(
    ("fields", "x", "y"),
    [
        ({}, "Estimated time", "SQNR"),
        ({"trials": changed(latency_ms=4.0)}, "Measured latency", "SQNR"),
        ({"trials": changed()[1:] + changed(latency_ms=4.0)[:1]}, "Estimated time", "SQNR"),
        ({"prefer": "size"}, "Size in MB", "SQNR"),
        ({"min_sqnr": None, "max_bytes": 30_000_000}, "Size in MB", "SQNR"),
        ({"min_metric": 0.9, "trials": changed(metric=0.8)}, "Estimated time", "Your metric"),
    ],
)
def test_the_axes_of_the_plans_follow_the_goal(fields, x, y):
    root = page(reports.plain(search=reports.search(**fields)))
    assert root.texts(".x-label")[0].startswith(x)
    assert root.texts(".y-label")[0].startswith(y)
    assert len(root.all(".plot")[0].all(".goal")) == 1


def test_plans_that_meet_the_goal_lie_above_its_line():
    (plot,) = page(reports.plain(search=reports.search())).all(".plot")
    pins, goal = plot.all("svg")[1:], at(plot.all(".goal")[0], "y1")
    assert [at(pin, "y") < goal for pin in pins if pin.all(".meets")] == [True] * 3
    assert [at(pin, "y") < goal for pin in pins if pin.all(".misses")] == [False] * 3
    assert [pin.text[:16] for pin in pins if pin.all(".ring")] == ["Plan 5 is chosen"]


def test_what_is_clipped_lies_outside_the_chosen_range():
    section = page(reports.full()).section("Ranges of the worst tensors")
    clipped, spoiled, dynamic, _ = section.all(".card")
    low, high = (at(edge, "x1") for edge in clipped.all(".edge"))

    def places(style):
        points = " ".join(shape.attributes["points"] for shape in clipped.all(style))
        return [float(x) for x in re.findall(r"([\d.]+),", points)]

    assert (min(places(".kept")), max(places(".kept"))) == (low, high)
    assert min(places(".clipped")) < low < high < max(places(".clipped"))
    assert not any(low < x < high for x in places(".clipped"))
    assert "0.42% is clipped" in clipped.text
    assert not spoiled.all(".clipped")
    assert not dynamic.all(".edge")


def test_a_long_list_is_folded_and_whole():
    section = page(reports.shapes(3000)).section("Tensors")
    assert [len(body.all("tr")) for body in section.all("tbody")] == [10, 2990]
    assert section.all("details")[0].texts("summary") == ["2,990 more"]


@pytest.mark.parametrize("report", [reports.full(), reports.shapes()])
def test_names_stay_text(report):
    hostile = with_each(report, str, lambda text: text + HOSTILE)
    text, root = hostile.to_html(), page(hostile)
    assert {n.tag for n in root.all()} <= {n.tag for n in page(report).all()}
    assert not {"src", "href", "onerror", "style"} & {a for n in root.all() for a in n.attributes}
    assert text.replace("\n", "").isprintable()
    assert MARKUP + r"\x00\x1b[31m\u202eevil\ud800" in root.text


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0.0, -1.0, 1e308, 5e-324])
@pytest.mark.parametrize("every", [1, 2, 3])
def test_odd_numbers_draw_inside_the_charts(value, every):
    turns = iter(range(10**6))
    report = with_each(reports.full(), float, lambda old: old if next(turns) % every else value)
    for node in page(report).all():
        for key in {"x", "y", "x1", "y1", "x2", "y2", "width", "height"} & set(node.attributes):
            assert not node.attributes[key].endswith("%") or 0 <= at(node, key) <= 100
        assert re.fullmatch(r"[\d., ]*", node.attributes.get("points", ""))


def test_empty_lists_draw_nothing():
    empty = r.TensorHistogram("t", 0, 0, [], None, None, 0)
    report = reports.plain(
        before=r.ModelSummary(None, 0, 0, {}),
        layers=r.LayerReport([], [], 5, 1, [empty]),
        search=reports.search(trials=[]),
        check=r.CheckReport("whole", "v", {}, 0, 0, 0, 0, [], [], []),
    )
    root = page(report)
    assert not root.all("figure")
    assert "No layer could be matched" in root.text


@given(st.lists(st.floats(), max_size=4), st.sampled_from([axis_over, axis_within]))
def test_an_axis_has_a_few_distinct_ticks_and_holds_its_values(values, build):
    axis = build("", values, margin=0.03)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8
    assert all(axis.start <= value <= axis.stop for value in values if 1e-200 < abs(value) < 1e200)


def test_partitions_too_thin_to_see_share_a_part_of_the_bar():
    found = replace(reports.check(), partitions=[1] * 500 + [498])
    (bar,) = page(reports.plain(check=found)).all(".tall")
    assert [(at(part, "width"), part.text) for part in bar.all("rect")[:2]] == [
        (49.8, "A partition of 498 nodes"),
        (50, "500 small partitions, with 500 nodes"),
    ]


def test_ticks_are_round():
    assert " ".join(axis_over("", [0.13, 0.87]).ticks.values()) == "0 0.2 0.4 0.6 0.8 1.0"
    assert " ".join(axis_within("", [130, 4100]).ticks.values()) == "1,000 2,000 3,000 4,000"
