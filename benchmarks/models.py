"""The real models of the benchmarks, each downloaded or exported once into `build/models`."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import onnx

from benchmarks import decoders, samples

FOLDER = Path(__file__).parent.parent / "build" / "models"
MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

DINOV2 = "facebook/dinov2-small"
DISTILGPT2 = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
MOBILENETV3 = "timm/mobilenetv3_large_100.ra_in1k"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
NER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN_T5 = "google/flan-t5-small"
DETR = "facebook/detr-resnet-50"

ALL = {}


def built_once(build):
    """Turn `build(path)` into a function that returns the path, building it if it is missing."""

    @functools.wraps(build)
    def model():
        folder = FOLDER / build.__name__
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            build(draft / "model.onnx")
            draft.rename(folder)
        return folder / "model.onnx"

    ALL[build.__name__] = model
    return model


def download(repository, name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, name), path)


def export(network, example, dynamic_axes, path, outputs=("logits",), **call_options):
    import torch

    class ChosenOutputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *inputs):
            found = self.network(**dict(zip(example, inputs, strict=True)), **call_options)
            return tuple(found[name] for name in outputs)

    torch.onnx.export(
        ChosenOutputs().eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=list(outputs),
        dynamic_shapes=(tuple(dynamic_axes for _ in example),),
        external_data=False,
        verbose=False,
    )


def export_text_model(network, path, **call_options):
    import torch

    example = {name: torch.ones(2, 9, dtype=torch.int64) for name in samples.TEXT_INPUTS}
    export(network, example, {0: "batch", 1: "sequence"}, path, **call_options)


def build_with_genai(precision, provider, path):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2]
    options = ["-o", path.parent, "-p", precision, "-e", provider, "-c", FOLDER / "genai-cache"]
    subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)


@built_once
def minilm(path):
    download(MINILM, "onnx/model.onnx", path)


@built_once
def minilm_int8(path):
    download(MINILM, "onnx/model_quantized.onnx", path)


@built_once
def kokoro(path):
    download(KOKORO, "onnx/model.onnx", path)


@built_once
def kokoro_int8(path):
    download(KOKORO, "onnx/model_quantized.onnx", path)


@built_once
def resnet50(path):
    import torch
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(network, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}, path)


@built_once
def resnet50_qdq(path):
    """ResNet-50 as ONNX Runtime's `quantize_static` writes it with default options."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    photos = iter(samples.photos(32, seed=0))

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(photos, None)

    quantize_static(resnet50(), path, Reader())


@built_once
def distilbert(path):
    from transformers import AutoModelForSequenceClassification

    export_text_model(AutoModelForSequenceClassification.from_pretrained(DISTILBERT), path)


@built_once
def smollm2(path):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    export_text_model(network, path, use_cache=False)


@built_once
def smollm2_int4(path):
    build_with_genai("int4", "cpu", path)


@built_once
def smollm2_fp16(path):
    build_with_genai("fp16", "webgpu", path)


# The models on which the optimizer and shape inference are measured.
REAL = list(ALL)


@built_once
def dinov2(path):
    import torch
    from transformers import AutoModel

    example = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    export(AutoModel.from_pretrained(DINOV2), example, {0: "batch"}, path, ["pooler_output"])


@built_once
def distilgpt2(path):
    from transformers import AutoModelForCausalLM

    export_text_model(AutoModelForCausalLM.from_pretrained(DISTILGPT2), path, use_cache=False)


@built_once
def fashion_cnn(path):
    """A small network with depthwise convolutions, trained here on Fashion-MNIST."""
    import torch
    from torch import nn

    def block(inputs, outputs, stride):
        depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs)
        pointwise = nn.Conv2d(inputs, outputs, 1)
        return [
            depthwise,
            nn.BatchNorm2d(inputs),
            nn.ReLU(),
            pointwise,
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    torch.manual_seed(0)
    stem = [nn.Conv2d(1, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    network = nn.Sequential(
        *stem, *block(32, 64, 2), *block(64, 128, 1), *block(128, 128, 2), *head
    )
    images, labels = (torch.from_numpy(array) for array in samples.fashion("train"))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randperm(len(images)).split(128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    names = {"input_names": ["image"], "output_names": ["logits"], "external_data": False}
    torch.onnx.export(network.eval(), (images[:2],), path, dynamic_shapes=({0: "batch"},), **names)


@built_once
def smollm2_genai(path):
    build_with_genai("fp32", "cpu", path)


@built_once
def smollm2_cached(path):
    decoders.export_with_cache(SMOLLM2, path)


@built_once
def smollm2_merged(path):
    onnx.save(decoders.merged(onnx.load(smollm2_cached())), path)


@built_once
def gpt2(path):
    decoders.export_with_cache(GPT2, path)


@built_once
def pythia(path):
    decoders.export_with_cache(PYTHIA, path)


@built_once
def mobilenetv3(path):
    import timm
    import torch

    network = timm.create_model(f"hf-hub:{MOBILENETV3}", pretrained=True).eval()
    names = {"input_names": ["pixel_values"], "output_names": ["logits"], "external_data": False}
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(network, example, path, dynamic_shapes=({0: "batch"},), **names)


@built_once
def wav2vec2(path):
    import torch
    from transformers import AutoModelForCTC

    example, axes = {"input_values": torch.zeros(2, 16000)}, {0: "batch", 1: "samples"}
    export(AutoModelForCTC.from_pretrained(WAV2VEC2), example, axes, path)


@built_once
def detr(path):
    import torch
    from transformers import AutoModelForObjectDetection

    network = AutoModelForObjectDetection.from_pretrained(DETR)
    example = {"pixel_values": torch.zeros(1, 3, *samples.SCENE_SIZE)}
    export(network, example, {}, path, ["logits", "pred_boxes"])


@built_once
def ner(path):
    from transformers import AutoModelForTokenClassification

    export_text_model(AutoModelForTokenClassification.from_pretrained(NER), path)


@built_once
def reranker(path):
    import torch
    from transformers import AutoModelForSequenceClassification

    network = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    names = (*samples.TEXT_INPUTS, "token_type_ids")
    example = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}
    export(network, example, {0: "batch", 1: "sequence"}, path)


@built_once
def flan_t5_encoder(path):
    from transformers import T5EncoderModel

    network = T5EncoderModel.from_pretrained(FLAN_T5, attn_implementation="eager")
    export_text_model(network, path, outputs=["last_hidden_state"])


def chain(nodes):
    """About this many nodes, in blocks of shape arithmetic, layout changes and repeated Q/DQ."""
    block = """
        s{i} = Shape(x{i})
        n{i} = Gather(s{i}, first)
        t{i} = Concat<axis = 0>(n{i}, tail)
        r{i} = Reshape(x{i}, t{i})
        c{i} = Identity(r{i})
        f{i} = Flatten(c{i})
        m{i} = MatMul(f{i}, w)
        a{i} = Relu(m{i})
        q{i} = QuantizeLinear(a{i}, scale)
        x{j} = DequantizeLinear(q{i}, scale)"""
    count = nodes // 10
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        chain (float[batch,4] x0) => (float[batch,4] x{count})
        <int64[1] first = {{0}}, int64[2] tail = {{2, 2}}, float scale = {{0.1}},
         float[4,4] w = {{0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0}}>
        {{ {"".join(block.format(i=i, j=i + 1) for i in range(count))} }}"""
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ALL:
        print(ALL[name]())
