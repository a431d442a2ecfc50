"""Olive's passes and their options, from release 0.3 to 0.13, with what qwright does about each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from qwright.pipeline.recipes.olive import steps, surgeries
from qwright.pipeline.recipes.olive.options import (
    Becomes,
    Holds,
    Json,
    Option,
    OwnWay,
    Read,
    Refused,
    unread,
)

Names = list[str]


@dataclass(frozen=True)
class Pass:
    names: Sequence[str]
    build: (
        Callable[[steps.Call], list[Json]] | None
    )  # None if it makes no model, so no option counts
    options: Sequence[Option]
    own_way: str | None = None  # where qwright differs whatever the options


def _same(*values: object) -> dict[object, object]:
    return {value: value for value in values}


EXTERNAL_DATA = (
    Option("save_as_external_data", bool, False, Becomes("enabled")),
    Option("external_data_name", str, None, Becomes("name")),
    Option("size_threshold", NonNegativeInt, 1024, Becomes("size-threshold")),
    Option("convert_attribute", bool, False, Becomes("attributes")),
    Option(
        "all_tensors_to_one_file",
        bool,
        True,
        Becomes("one-file", notes={False: "the files are numbered, and not named for tensors"}),
    ),
)

NO_EVALUATOR = OwnWay("no metric is computed and no goal is checked, but qwright verifies itself")
OLIVE_ONLY = OwnWay("this concerns only how Olive runs")
ONE_OUTPUT = OwnWay("only the last model is written, as model.onnx")
ONLY_DATA = OwnWay("samples come only from --data")
OF_EVERY_PASS = (
    *unread("evaluator", NO_EVALUATOR),
    *unread("output_name", ONE_OUTPUT),
    *unread("user_script script_dir", OwnWay("no script is run")),
    *unread("host clean_run_cache disable_search", OLIVE_ONLY),
)

_NUMERIC = [code for code in range(1, 29) if code not in (8, 14, 15)]  # no strings, none complex
_CAST_IO = (
    Option("name_pattern", str | None, "logits", Becomes("match")),
    Option("source_dtype", int, 10, Becomes("from", _same(*_NUMERIC))),
    Option("target_dtype", int, 1, Becomes("to", _same(*_NUMERIC))),
)

_UNCLIPPED = OwnWay("qwright clamps only masks, and leaves what else does not fit in float32")
_OWN_SHAPES = "qwright always infers shapes, in its own way"
_FLOAT16 = (
    Option("keep_io_types", bool | Names, False, Read("`cast-io` for all that it does not keep")),
    Option("op_block_list", Names, None, Read("`keep`")),
    Option("node_block_list", Names, None, Read("`keep`")),
    Option("op_include_list", Names, None, Read("`keep` for the others")),
    Option("node_include_list", Names, None, Read("`keep` for the others")),
    Option("min_positive_val", float, 1e-7, _UNCLIPPED),
    Option("max_finite_val", float, 1e4, _UNCLIPPED),
    Option("use_symbolic_shape_infer", bool, True, OwnWay(_OWN_SHAPES, [True])),
    Option("disable_shape_infer", bool, False, OwnWay(_OWN_SHAPES, [False])),
)

_OWN_RULES = OwnWay("qwright's own rules run all the same", [True])
_PEEPHOLE = (
    Option("fuse_reshape_operations", bool, True, Read("false skips `merge-reshapes`")),
    Option("onnxscript_optimize", bool, True, _OWN_RULES),
    Option("onnxoptimizer_optimize", bool, True, _OWN_RULES),
    Option(
        "cast_chain_elimination",
        bool,
        False,
        OwnWay("Casts are merged only where no value changes", [False]),
    ),
    Option(
        "fix_com_microsoft_opset",
        bool,
        False,
        OwnWay(
            "no import is added for the input's nodes, which ONNX Runtime runs without", [False]
        ),
    ),
)

_PREPROCESS = (
    Option("skip_optimization", bool, False, Read("true gives `shapes` for `optimize`")),
    Option("skip_onnx_shape", bool, False, OwnWay(_OWN_SHAPES, [False])),
    Option("skip_symbolic_shape", bool, False, OwnWay(_OWN_SHAPES, [False])),
)

_OPSET = Annotated[int, Field(ge=7, le=steps.NEWEST_OPSET)]

_FIXED_SHAPE = (
    Option("dim_param", Names, None, Read("the names in `dim`")),
    Option("dim_value", list[NonNegativeInt], None, Read("their sizes")),
    Option("input_name", Names, None, Read("`dim`, for each dim of these inputs that varies")),
    Option("input_shape", list[list[PositiveInt]], None, Read("their sizes")),
)

_DATA = (
    Option("data_config", str | Json, None, Read("`--data` stands in for it")),
    *unread("dataloader_func dataloader_func_kwargs data_dir batch_size", ONLY_DATA),
)
_EXCLUDE = Option("nodes_to_exclude", Names, None, Read("`keep`"))

_SIGNED = "weights are symmetric int8"
_OWN_PLAN = "qwright plans for itself which tensors are quantized"
_OWN_SMOOTHING = "qwright decides on SmoothQuant for each layer"
_SYMMETRY = (
    Option(
        "activation_symmetric",
        bool,
        False,
        Refused("qwright's activations have zero points", [False]),
        ["ActivationSymmetric"],
    ),
    Option("weight_symmetric", bool, None, OwnWay(_SIGNED, [True]), ["WeightSymmetric"]),
)
_SWITCHES = (  # options of their own in older releases
    Option("EnableSubgraph", bool, None, OwnWay("subgraphs are quantized too", [True])),
    Option("MatMulConstBOnly", bool, None, OwnWay("only weights' products are quantized", [True])),
    Option("ForceQuantizeNoInputCheck", bool, False, OwnWay(_OWN_PLAN, [False])),
    Option("extra.Sigmoid.nnapi", bool, False, OwnWay(_OWN_PLAN, [False])),
)
_RANGE_OVERRIDES = (
    Option(
        "min_real_range",
        float,
        None,
        OwnWay("qwright sets no least range"),
        ["MinimumRealRange"],
    ),
    Option(
        "tensor_quant_overrides",
        Json,
        None,
        Refused("qwright takes no parameters for single tensors"),
        ["TensorQuantOverrides"],
    ),
)
_EXTRA = (
    *_SYMMETRY,
    *_SWITCHES,
    *_RANGE_OVERRIDES,
    *unread("CalibMaxIntermediateOutputs CalibStridedMinMax", OwnWay("qwright bounds its memory")),
    *unread(
        """AddQDQPairToWeight DedicatedQDQPair OpTypesToExcludeOutputQuantization QuantizeBias
        QDQOpTypePerChannelSupportToAxis QDQKeepRemovableActivations UseQDQContribOps
        QDQDisableWeightAdjustForInt32Bias""",
        OwnWay("qwright places Q and DQ as its target needs them"),
    ),
    *unread(
        "CalibMovingAverage CalibMovingAverageConstant CalibPercentile CalibTensorRangeSymmetric",
        OwnWay("qwright's calibration has no such setting"),
    ),
    *unread("SmoothQuant SmoothQuantAlpha SmoothQuantFolding", OwnWay(_OWN_SMOOTHING)),
    *unread("DefaultTensorType DisableShapeInference", OwnWay(_OWN_SHAPES)),
)
INT8 = (
    Option("quant_mode", str, None, Read("chooses the pass", ["static", "dynamic"])),
    Option(
        "precision",
        str,
        "int8",
        Becomes(
            "to",
            dict.fromkeys(["int8", "QInt8", "uint8", "QUInt8"], "int8"),
            dict.fromkeys(["uint8", "QUInt8"], _SIGNED),
        ),
        ["weight_type"],
    ),
    Option("reduce_range", bool, False, Becomes("reduce-range")),
    Option("op_types_to_quantize", Names, None, Read("`keep` for the others")),
    Option("op_types_to_exclude", Names, None, Read("`keep`")),
    Option("nodes_to_quantize", Names, None, Read("`keep` for the others")),
    _EXCLUDE,
    Option("per_channel", bool, False, OwnWay("each output channel has its own scale", [True])),
    Option("quant_preprocess", bool, True, OwnWay("qwright prepares the model anyway", [True])),
    Option("append_first_op_types_to_quantize_list", bool, False, OwnWay(_OWN_PLAN, [False])),
    *_SYMMETRY,
    *_SWITCHES,
    Option("extra_options", Json, None, Holds(_EXTRA)),
)
STATIC = (
    *_DATA,
    Option(
        "activation_type",
        str,
        "int8",
        Becomes(
            "activations",
            _same("int8", "uint8", "int16", "uint16")
            | {"QInt8": "int8", "QUInt8": "uint8", "QInt16": "int16", "QUInt16": "uint16"},
        ),
    ),
    Option(
        "calibrate_method",
        str,
        "MinMax",
        Becomes(
            "calibration",
            {"MinMax": "minmax", "Percentile": "percentile", "Entropy": "search"},
            {"Entropy": "qwright searches for the range with the least error instead"},
        ),
    ),
    Option("quant_format", str, "QDQ", OwnWay("qwright writes QDQ, which runtimes fuse", ["QDQ"])),
    Option("prepare_qnn_config", bool, False, Read("chooses a [target](#targets)")),
    Option("prepare_qdq_config", bool, True, OwnWay(_OWN_PLAN)),
    Option(
        "calibration_providers",
        list[Any],
        None,
        OwnWay("qwright calibrates on the CPU", [["CPUExecutionProvider"]]),
    ),
    Option("qnn_extra_options", Json, None, OwnWay("the qnn target has its own settings")),
    *_RANGE_OVERRIDES,
)
_UNUSED = OwnWay("dynamic quantization has no use for this")
_NOT_STATIC = [replace(option, default=None, treatment=_UNUSED) for option in STATIC]

STATIC_PASS = Pass(
    ["OnnxStaticQuantization", "OnnxQuantization"],
    steps.static_int8,
    (*INT8, *STATIC),
    "only the input of a MatMul is quantized, and operators between convolutions stay on codes",
)
DYNAMIC_PASS = Pass(
    ["OnnxDynamicQuantization"],
    steps.dynamic_int8,
    (*INT8, *_NOT_STATIC),
    "convolutions get int8 weights and compute in float, which is faster",
)
BY_QUANT_MODE = {"static": STATIC_PASS, "dynamic": DYNAMIC_PASS}


def _block_size(default: int) -> Option:
    return Option("block_size", int, default, Becomes("block-size", steps.BLOCK_SIZES))


_OWN_ROUNDING = "qwright rounds in its own way"
_BLOCKED = f"{_OWN_ROUNDING}, takes a Gemm for a MatMul, and may give a few weights more bits"
_ACCURACY = Option("accuracy_level", int, 0, Becomes("accuracy-level", _same(*range(5))))
_AXIS = Option("axis", int, 0, OwnWay("blocks lie along the inner axis", [0]))
_BITS = Option("bits", int, 4, Becomes("to", steps.WIDTHS))
_INCLUDE = Option("nodes_to_include", Names, None, Read("`keep` for the others"))
_SYMMETRIC = Option("is_symmetric", bool, True, Becomes("symmetric"))
_OF_AN_ALGORITHM = (
    _block_size(32),
    _SYMMETRIC,
    _ACCURACY,
    Option("op_types_to_quantize", Names, None, Read("`keep` for the others; by default, MatMul")),
    Option(
        "quant_axes",
        dict[str, int],
        None,
        Refused(
            "blocks lie along a MatMul's axis 0 and a Gather's axis 1",
            [{"MatMul": 0}, {"Gather": 1}, {"MatMul": 0, "Gather": 1}],
        ),
    ),
)
_TUNING = unread("percdamp actorder mse perchannel ratios axis", OwnWay(_OWN_ROUNDING))
_MATMUL_4_BITS = (
    *_OF_AN_ALGORITHM,
    _EXCLUDE,
    Option("nodes_to_include", Names, None, Read("these too, whatever their operator")),
    Option("algorithm", str, None, Read("GPTQ needs `--data`", ["DEFAULT", "RTN", "HQQ", "GPTQ"])),
    Option(
        "weight_only_quant_configs",
        Json,
        None,
        Holds((*_OF_AN_ALGORITHM, _BITS, *_TUNING), wins=True),
    ),
    *_DATA,
)
_PER_NODE = Option(
    "customized_weight_config",
    dict[str, Json],
    None,
    Read("a step for each `bits` and `group_size` that nodes have"),
)

_CHANNELS_LAST = Refused("qwright does not transpose inputs or outputs")
_QNN_PREPROCESS = (
    Option("fuse_layernorm", bool, False, Read("false skips `fuse-layer-norm`")),
    Option("inputs_to_make_channel_last", Names, None, _CHANNELS_LAST),
    Option("outputs_to_make_channel_last", Names, None, _CHANNELS_LAST),
)
_CONTEXT = (
    Option("provider_options", Json, None, Read("`soc_model` is `soc`, and the rest get a note")),
    *unread("session_options", OwnWay("qwright compiles with its own settings")),
    Option("embed_context", bool, False, OwnWay("the binary is inside model.onnx", [True])),
    Option("weight_sharing", bool, False, OwnWay("one model has none to share with", [False])),
    Option(
        "disable_cpu_fallback",
        bool,
        False,
        OwnWay("nodes left to the CPU are only reported", [False]),
    ),
)

_OWN_FUSIONS = "qwright's own rules run, which fuse norms and GELU, and attention only for the CPU"
_TRANSFORMER = (
    Option("float16", bool, False, Read("`quantize` to `fp16`")),
    Option("keep_io_types", bool | Names, True, Read("`cast-io` for all that it does not keep")),
    Option("force_fp32_ops", Names, None, Read("`keep`")),
    Option("force_fp32_nodes", Names, None, Read("`keep`")),
    Option("input_int32", bool, False, Read("`cast-io` for the int64 inputs")),
    Option("use_gqa", bool, False, Refused("qwright makes no GroupQueryAttention", [False])),
    *unread(
        """model_type num_heads num_key_value_heads hidden_size optimization_options opt_level
        use_gpu only_onnxruntime force_fp16_inputs""",
        OwnWay("qwright's rules have no such setting"),
    ),
)
_MIXED = (
    Option(
        "op_block_list",
        Names,
        ["SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization", "Relu", "Add"],
        Read("`keep`"),
    ),
    *unread("atol", OwnWay("the last MatMul stays in float32 whatever its weights")),
)
_UNSIGNED = OwnWay("the weights are unsigned, with zero points", [False])
_TO_QDQ = (
    Option("use_signed_int", bool, False, _UNSIGNED, ["use_int4"]),
    Option("add_zero_point", bool, False, OwnWay("every DQ has zero points", [True])),
    Option("use_transpose_op", bool, False, OwnWay("the weight is stored transposed", [False])),
    Option("nodes_to_exclude", Names, None, Refused("qwright converts every MatMulNBits or none")),
)
_SURGERIES = (
    Option("surgeries", list[Json], None, Read("see [the surgeons](#surgeons)")),
    *unread("remove_duplicate_initializers", OwnWay("only qwright's rules merge equal constants")),
)

_WEIGHT_ONLY = (
    _BITS,
    Option("group_size", int, 32, Becomes("block-size", steps.BLOCK_SIZES)),
    Option("scheme", str, "asym", Becomes("symmetric", {"asym": False, "sym": True})),
    Option("algorithm", str, "RTN", Read("any but RTN needs `--data`, and gives GPTQ")),
)
NEURAL_COMPRESSOR = (
    Option("reduce_range", bool, False, Becomes("reduce-range")),
    Option("weight_only_config", Json, None, Holds(_WEIGHT_ONLY)),
    Option("op_type_dict", Json, None, Refused("qwright takes no settings for single operators")),
    *_DATA,
    *unread("metric tuning_criterion", NO_EVALUATOR),
    *unread("recipes", OwnWay(_OWN_SMOOTHING)),
    *unread(
        """device backend domain workspace quant_level excluded_precisions quant_format
        calibration_sampling_size diagnosis""",
        OwnWay(_OWN_PLAN),
    ),
)


def _neural_compressor(names: Names, approach: str) -> Pass:
    how = Read("chooses int8's ranges, or blocks", ["static", "dynamic", "weight_only"])
    options = (Option("approach", str, approach, how), *NEURAL_COMPRESSOR)
    return Pass(names, steps.neural_compressor, options, "qwright's own quantizer runs instead")


PASSES = (
    Pass(["OnnxIODataTypeConverter", "OnnxIOFloat16ToFloat32"], steps.cast_io, _CAST_IO),
    Pass(["OnnxFloatToFloat16"], steps.float16, _FLOAT16),
    Pass(["OnnxPeepholeOptimizer", "OnnxModelOptimizer"], steps.simplify, _PEEPHOLE),
    Pass(["OnnxQuantizationPreprocess"], steps.preprocess, _PREPROCESS),
    Pass(
        ["OnnxOpVersionConversion"],
        steps.convert_opset,
        [Option("target_opset", _OPSET, None, Read(f"`opset`; by default {steps.NEWEST_OPSET}"))],
        "qwright's default rules run as well",
    ),
    Pass(["DynamicToFixedShape"], steps.fix_shapes, _FIXED_SHAPE),
    DYNAMIC_PASS,
    STATIC_PASS,
    Pass(["OnnxMatMul4Quantizer"], steps.matmul_4_bits, _MATMUL_4_BITS, _BLOCKED),
    Pass(
        ["OnnxBlockWiseRtnQuantization"],
        steps.blocked_products_and_tables,
        (_BITS, _block_size(128), _SYMMETRIC, _ACCURACY, _AXIS, _EXCLUDE, _INCLUDE),
        _BLOCKED,
    ),
    Pass(
        ["OnnxHqqQuantization"],
        steps.blocked_products,
        (_block_size(128), _ACCURACY, _AXIS, _EXCLUDE, _INCLUDE),
        _BLOCKED,
    ),
    Pass(
        ["OnnxKQuantQuantization"],
        steps.blocked_by_node,
        (_BITS, _block_size(32), _ACCURACY, _EXCLUDE, _PER_NODE),
        _BLOCKED,
    ),
    _neural_compressor(["IncQuantization", "IncStaticQuantization"], "static"),
    _neural_compressor(["IncDynamicQuantization"], "dynamic"),
    Pass(
        ["MatMulNBitsToQDQ"],
        steps.raise_blocked,
        _TO_QDQ,
        "QLinearConv and its kin become QDQ too, and qwright's default rules run as well",
    ),
    Pass(["OrtMixedPrecision"], steps.mixed_precision, _MIXED),
    Pass(["OrtTransformersOptimization"], steps.optimize_transformer, _TRANSFORMER, _OWN_FUSIONS),
    Pass(["OnnxScriptFusion"], steps.simplify, (), _OWN_FUSIONS),
    Pass(["GraphSurgeries"], surgeries.operate, _SURGERIES),
    Pass(
        ["QNNPreprocess"], steps.preprocess_for_qnn, _QNN_PREPROCESS, "qwright's default rules run"
    ),
    Pass(["EPContextBinaryGenerator"], steps.compile_context, _CONTEXT),
    Pass(
        ["OrtSessionParamsTuning", "OrtPerfTuning"],
        None,
        (),
        "this leaves the model as it is, and qwright tunes no session",
    ),
)
