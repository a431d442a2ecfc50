"""From a pass, with its options read, to the steps of a recipe."""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwright.pipeline.recipes.olive.findings import Findings, setting, shown
from qwright.pipeline.recipes.olive.options import Becomes, Json, Option, Reading, read
from qwright.pipeline.recipes.olive.outline import Node, Outline, outline_of
from qwright.pipeline.recipes.olive.systems import STANDARD, target_for
from qwright.report import listed
from qwright.targets import TARGETS

# All whose weights `quantize` converts. Its own list would import onnx, and translating must not.
LAYERS = (
    *("MatMul", "Gemm", "Gather", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN"),
    *("Attention", "EmbedLayerNormalization", "FusedConv", "FusedGemm", "FusedMatMul"),
)
NEWEST_OPSET = 28  # that ONNX Runtime runs. Olive's default is onnx's newest, which it may not.
_PRODUCTS = ("MatMul", "Gemm")
_BLOCKED_DQ_OPSET, _TWO_BIT_OPSET = 21, 25
WIDTHS = {2: "int2", 4: "int4", 8: "int8"}
BLOCK_SIZES = {size: size for size in TARGETS["cpu"].block_sizes}
OF_A_NODE = (
    Option("bits", int, None, Becomes("to", WIDTHS)),
    Option("group_size", int, None, Becomes("block-size", BLOCK_SIZES)),
)


@dataclass
class Workflow:
    """What its passes share."""

    model: Path | None  # None if it was refused
    providers: list[str]
    has_data: bool
    findings: Findings
    steps: list[Json] = field(default_factory=list)  # so far
    compiling: Json = field(default_factory=dict)  # the recipe's keys for a context binary

    @functools.cached_property
    def target(self) -> str | None:
        """Found on first use: a provider is no obstacle to passes that take no target."""
        targets = {target_for(provider, self.findings) for provider in self.providers} - {None}
        if len(targets) > 1:
            self.findings.refuse(listed(self.providers), "a run has one target, so choose one")
        return min(filter(None, targets), default=None)

    @functools.cached_property
    def outline(self) -> Outline | None:
        return None if self.model is None else outline_of(self.model)

    @property
    def is_rewritten(self) -> bool:
        """Whether the model may by now have nodes that its file lacks, Casts aside."""
        return any(step["command"] in ("optimize", "quantize") for step in self.steps)


@dataclass(frozen=True)
class Call:
    """One pass in a workflow."""

    workflow: Workflow
    reading: Reading
    findings: Findings

    def __getitem__(self, option: str) -> Any:
        """None for an option that this pass does not have."""
        return self.reading.values.get(option)

    def step(self, command: str, **keys: object) -> Json:
        given = {"command": command, **self.reading.keys, **keys}
        return {key: value for key, value in given.items() if value not in (None, [])}

    def outline_for(self, option: str) -> Outline | None:
        if self.workflow.model is not None and self.workflow.outline is None:
            self.findings.refuse(option, "this needs a model in ONNX's binary format")
        return self.workflow.outline


def cast_io(call: Call) -> list[Json]:
    try:
        re.compile(pattern := call["name_pattern"] or "")
    except (re.error, OverflowError) as error:
        call.findings.refuse(setting("name_pattern", pattern), f"this is no pattern ({error})")
    if call["source_dtype"] == call["target_dtype"]:
        call.findings.note("source_dtype, target_dtype", "they are equal, so nothing is cast")
        return []
    return [call.step("cast-io", optional=True)]


def float16(call: Call) -> list[Json]:
    keep = [*_any_of(call["op_block_list"]), *_each_of(call["node_block_list"])]
    for kind in ("op", "node"):
        if call[f"{kind}_include_list"] and call[f"{kind}_block_list"] is not None:
            call.findings.refuse(f"{kind}_include_list, {kind}_block_list", "give only one")
    if operators := call["op_include_list"]:
        others = _nodes_but(call, "op_include_list", lambda node: node.operator in operators)
        keep += _any_of(node.operator for node in others)
    if names := call["node_include_list"]:
        keep += _named(_nodes_but(call, "node_include_list", lambda node: node.name in names))
    return _halved(call, keep, call["keep_io_types"])


def mixed_precision(call: Call) -> list[Json]:
    """Olive leaves the first output in float32, with its node, if that is a MatMul."""
    last = []
    if (outline := call.outline_for("OrtMixedPrecision")) is not None:
        last = [
            n for n in outline.nodes if n.operator == "MatMul" and [n.output] == outline.outputs[:1]
        ]
    keep = [*_any_of(call["op_block_list"]), *_any_of(node.name or node.output for node in last)]
    return _halved(call, keep, [node.output for node in last])


def _halved(call: Call, keep: list[str], kept: bool | list[str]) -> list[Json]:
    """`kept` says which inputs and outputs stay in float32."""
    steps = [
        call.step("quantize", to="fp16", keep=keep, target=call.workflow.target, optional=True)
    ]
    if kept is not True:
        others_only = "".join(f"^(?!{pattern})" for pattern in _any_of(kept or ())) or None
        types = {"from": "float32", "to": "float16"}
        steps.append(call.step("cast-io", **types, match=others_only, optional=True))
    return steps


def simplify(call: Call) -> list[Json]:
    skip = ["merge-reshapes"] if call["fuse_reshape_operations"] is False else []
    return [call.step("optimize", skip=skip, target=call.workflow.target)]


def preprocess_for_qnn(call: Call) -> list[Json]:
    skip = [] if call["fuse_layernorm"] else ["fuse-layer-norm"]
    return [call.step("optimize", skip=skip, target=STANDARD)]


def optimize_transformer(call: Call) -> list[Json]:
    steps = simplify(call)
    if call["float16"]:
        keep = [*_any_of(call["force_fp32_ops"]), *_each_of(call["force_fp32_nodes"])]
        steps += _halved(call, keep, call["keep_io_types"])
    if call["input_int32"] and (outline := call.outline_for("input_int32")) and outline.inputs:
        types = {"from": "int64", "to": "int32"}
        steps.append(call.step("cast-io", **types, match=_any_of(outline.inputs)[0], optional=True))
    return steps


def raise_blocked(call: Call) -> list[Json]:
    """The opset is raised to the first whose DQ takes blocks, and never lowered."""
    earlier, outline = call.workflow.steps, call.outline_for("MatMulNBitsToQDQ")
    opsets = [outline.opset if outline else 0, *(s["opset"] for s in earlier if "opset" in s)]
    has_two_bits = any(step.get("to") == "int2" for step in earlier)
    needed = _TWO_BIT_OPSET if has_two_bits else _BLOCKED_DQ_OPSET
    opset = needed if opsets[-1] < needed else None
    return [call.step("optimize", allow=["raise-qoperators"], opset=opset, target=STANDARD)]


def compile_context(call: Call) -> list[Json]:
    """A recipe compiles after its last step, for that step's target."""
    workflow, options = call.workflow, dict(call["provider_options"] or {})
    if workflow.providers != ["QNNExecutionProvider"]:
        call.findings.refuse(listed(workflow.providers), "qwright compiles only for QNN")
    if not (soc := options.pop("soc_model", None)):
        reason = "qwright compiles for a named chip, so give its number"
        call.findings.refuse("no provider_options.soc_model", reason)
    for key in options:
        call.findings.note(f"provider_options.{key}", "qwright compiles with its own settings")
    workflow.compiling = {"precompile": True, "soc": str(soc)}
    targets = [step["target"] for step in workflow.steps if "target" in step]
    return [] if targets[-1:] == ["qnn"] else [call.step("optimize", target="qnn")]


def preprocess(call: Call) -> list[Json]:
    return [call.step("shapes")] if call["skip_optimization"] else simplify(call)


def convert_opset(call: Call) -> list[Json]:
    if (opset := call["target_opset"]) is None:
        opset = NEWEST_OPSET
        call.findings.note("no target_opset", f"qwright takes {opset}, which ONNX Runtime runs")
    return [call.step("optimize", opset=opset, target=STANDARD)]


def fix_shapes(call: Call) -> list[Json]:
    if bool(call["dim_param"]) == bool(call["input_name"]):
        call.findings.refuse("dim_param, input_name", "give one of the two")
        return []
    pair = ("dim_param", "dim_value") if call["dim_param"] else ("input_name", "input_shape")
    names, sizes = (call[option] or [] for option in pair)
    if len(names) != len(sizes):
        call.findings.refuse(", ".join(pair), "these have to be of one length")
        return []
    dims = dict(zip(names, sizes, strict=True))
    return [
        call.step("shapes", dim=dims if call["dim_param"] else _dims(call, dims), optional=True)
    ]


def _dims(call: Call, shapes: dict[str, list[int]]) -> dict[str, int]:
    if (outline := call.outline_for("input_name")) is None:
        return {}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if (dims := outline.inputs.get(name)) is None:
            inputs = listed(map(shown, outline.inputs))
            call.findings.refuse(f"input_name {shown(name)}", f"the model's inputs are {inputs}")
            continue
        pairs = zip(dims, shape, strict=False)
        settled = [sizes.setdefault(dim, n) if isinstance(dim, str) else dim for dim, n in pairs]
        if len(dims) != len(shape) or settled != shape:
            now = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
            call.findings.refuse(f"input_shape {shape}", f"{shown(name)} is {shown(now, 120)}")
    return sizes


def dynamic_int8(call: Call) -> list[Json]:
    keep = _int8_keep(call, _with_gemm(call["op_types_to_quantize"] or LAYERS))
    return [call.step("quantize", ranges="dynamic", keep=keep, target=call.workflow.target)]


def static_int8(call: Call) -> list[Json]:
    _ask_for_data(call)
    for_qnn = call["prepare_qnn_config"]
    target = target_for("prepare_qnn_config", call.findings) if for_qnn else call.workflow.target
    keep = _int8_keep(call, call["op_types_to_quantize"] or LAYERS)
    step = call.step("quantize", ranges="static", keep=keep, target=target)
    is_default = "activation_type" not in call.reading.given
    if is_default and target is not None and TARGETS[target].wants_unsigned_activations:
        step["activations"] = "uint8"
        call.findings.note("no activation_type", f"the {target} target is faster with uint8")
    return [step]


def _int8_keep(call: Call, operators: Collection[str]) -> list[str]:
    if others := [name for name in operators if name not in LAYERS]:
        subject = f"op_types_to_quantize {listed(map(shown, others))}"
        call.findings.note(subject, f"qwright chooses only among {', '.join(LAYERS)}")
    chosen = [name for name in operators if name not in (call["op_types_to_exclude"] or ())]
    return _all_but(call, chosen, "nodes_to_quantize")


def matmul_4_bits(call: Call) -> list[Json]:
    """Here `nodes_to_include` adds to the operators. In the newer passes it narrows them."""
    if call["algorithm"] == "GPTQ":
        _ask_for_data(call)
    elif call["data_config"] is not None:
        call.findings.note("data_config", "only GPTQ would read it")
    operators = _with_gemm(call["op_types_to_quantize"] or ["MatMul"])
    if not (names := call["nodes_to_include"]):
        return _blocked(call, _all_but(call, operators))
    skipped = set(LAYERS).difference(operators)
    others = _nodes_but(
        call, "nodes_to_include", lambda node: node.operator not in skipped or node.name in names
    )
    return _blocked(call, [*_named(others), *_each_of(call["nodes_to_exclude"])])


def blocked_products(call: Call) -> list[Json]:
    return _blocked(call, _all_but(call, _PRODUCTS, "nodes_to_include"))


def blocked_by_node(call: Call) -> list[Json]:
    """A step for the pass's own format, and then one for each that single nodes ask for."""
    first: Json = {"block-size": 0} | blocked_products(call)[
        0
    ]  # which it lacks if that was refused
    names_by_format: dict[tuple[str, int], list[str]] = {}
    for name, given in (call["customized_weight_config"] or {}).items():
        keys = (
            first
            | read(
                given, OF_A_NODE, call.findings.at(f"{call.findings.place}, node {shown(name)}")
            ).keys
        )
        names_by_format.setdefault((keys["to"], keys["block-size"]), []).append(name)
    names_by_format.pop((first["to"], first["block-size"]), None)
    if not names_by_format:
        return [first]
    steps, groups = [], list(names_by_format.values())
    for number, (to, size) in enumerate([(first["to"], first["block-size"]), *names_by_format]):
        later = _each_of(name for names in groups[number:] for name in names)
        keys = {"to": to, "block-size": size, "weight-only": to == "int8", "optional": True}
        steps.append(first | keys | {"keep": [*first.get("keep", ()), *later]})
    return steps


def neural_compressor(call: Call) -> list[Json]:
    """Only the keys that the approach has a use for go into its step."""
    keys = call.reading.keys
    if call["approach"] != "weight_only":
        call.reading.keys = {key: keys[key] for key in keys.keys() & {"reduce-range"}}
        return dynamic_int8(call) if call["approach"] == "dynamic" else static_int8(call)
    keys.pop("reduce-range", None)
    if str(call["algorithm"]).upper() != "RTN":
        _ask_for_data(call)
    return blocked_products(call)


def blocked_products_and_tables(call: Call) -> list[Json]:
    operators = _PRODUCTS if call["bits"] == 2 else (*_PRODUCTS, "Gather")
    return _blocked(call, _all_but(call, operators, "nodes_to_include"))


def _blocked(call: Call, keep: list[str]) -> list[Json]:
    """Olive writes MatMulNBits whatever the provider, so a target without it gives way."""
    if (target := call.workflow.target) is not None and not TARGETS[target].has_block_kernels:
        target = "cpu"
    step = {"to": "int4"} | call.step("quantize", keep=keep, target=target)
    return [step | {"weight-only": True} if step["to"] == "int8" else step]


def _ask_for_data(call: Call) -> None:
    config = call["data_config"]
    subject = "no data_config" if config is None else setting("data_config", config)
    if not call.workflow.has_data:
        call.findings.refuse(subject, "qwright runs no data loader, so give samples with --data")
    elif config is not None:
        call.findings.note(subject, "--data stands in for it")


def _with_gemm(operators: Collection[str]) -> list[str]:
    return [*operators, "Gemm"] if "MatMul" in operators else [*operators]


def _all_but(call: Call, operators: Collection[str], only: str = "") -> list[str]:
    """`keep` for the layers outside `operators`, and those that the option `only` leaves out."""
    keep, skipped = _each_of(call["nodes_to_exclude"]), [x for x in LAYERS if x not in operators]
    if skipped and (outline := call.workflow.outline) is not None:
        # A pattern that matches nothing gets a warning. An earlier step can only have added a Gemm.
        present = {node.operator for node in outline.nodes}
        skipped = [
            x for x in skipped if x in present or (x == "Gemm" and call.workflow.is_rewritten)
        ]
    if names := call[only]:
        keep += _named(
            _nodes_but(call, only, lambda n: n.operator not in LAYERS or n.name in names)
        )
    return keep + _any_of(skipped)


def _nodes_but(call: Call, option: str, is_chosen: Callable[[Node], bool]) -> list[Node]:
    """What an option that lists the things to convert leaves over."""
    if call.workflow.is_rewritten:
        reason = (
            "an earlier pass gives the model other nodes than Olive's, so list those to exclude"
        )
        call.findings.refuse(option, reason)
        return []
    if (outline := call.outline_for(option)) is None:
        return []
    known = {text for node in outline.nodes for text in (node.name, node.operator)}
    if absent := [name for name in call[option] if name not in known]:
        call.findings.note(f"{option} {listed(map(shown, absent))}", "the model has no such node")
    return [node for node in outline.nodes if not is_chosen(node)]


def _named(nodes: Iterable[Node]) -> list[str]:
    return _any_of(filter(None, (node.name or node.output for node in nodes)))


def _each_of(names: Iterable[str] | None) -> list[str]:
    """A pattern for each, so that the report warns of one that the model lacks."""
    return [f"^{re.escape(name)}$" for name in names or ()]


def _any_of(names: Iterable[str] | None) -> list[str]:
    choices = "|".join(map(re.escape, dict.fromkeys(names or ())))
    return [f"^(?:{choices})$"] if choices else []
