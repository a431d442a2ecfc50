"""Olive's passes that have no counterpart, by the reason."""

PASSES = {
    "this starts from a PyTorch model, so run it in Olive and give qwright the ONNX result": """
        OnnxConversion OptimumConversion ModelBuilder MobiusBuilder AutoAWQQuantizer AutoClip
        CaptureSplitInfo CaptureLayerAnnotations DoRA Gptq GptqQuantizer GptqModel KQuant LoftQ LoHa
        LoKr LoRA MergeAdapterWeights QLoRA QuaRot Rtn SDLoRA SelectiveMixedPrecision SliceGPT
        SparseGPT SpinQuant""",
    "qwright writes only ONNX, and runs no vendor's converter": """
        OpenVINOConversion OpenVINOEncapsulation OpenVINOIoUpdate OpenVINOOptimumConversion
        OpenVINOQuantization OpenVINOQuantizationWithAccuracy OpenVINOWeightCompression
        QairtEncapsulation QairtGenAIBuilder QairtMHA2SHA QairtPipelinePass QairtPreparation
        QNNContextBinaryGenerator QNNConversion QNNModelLibGenerator SNPEConversion SNPEQuantization
        SNPEtoONNXConversion VitisGenerateModelLLM VitisGenerateModelSD""",
    "qwright has not this vendor's formats, so use OnnxStaticQuantization or a blocked pass": """
        AimetQuantization NVModelOptQuantization OnnxBnb4Quantization QuarkQuantization
        VitisAIQuantization""",
    "a run takes one graph and gives one, so qwright neither splits nor joins models": """
        ComposeOnnxModels ExtractAdapters OptimumMerging SplitModel StaticLLM""",
    "qwright does not rebuild a model's inputs or outputs": """
        AppendPrePostProcessingOps InputNCHWtoNHWC InsertBeamSearch NVModelOptGraphSurgery""",
    "qwright writes no such metadata": "AddOliveMetadata VitisAIAddMetaData",
    "qwright takes no types for single tensors, so use nodes_to_exclude": "MixedPrecisionOverrides",
    "qwright loads no PyTorch model to compare with, so leave this out": "OnnxDiscrepancyCheck",
}


def reason_for(kind: object) -> str | None:
    name = str(kind).lower()
    return next((why for why, names in PASSES.items() if name in names.lower().split()), None)
