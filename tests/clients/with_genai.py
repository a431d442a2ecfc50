"""Build and load folders with onnxruntime-genai."""

import runpy
import sys
from unittest import mock

import onnxruntime_genai as genai
import transformers

from tests.clients.serving import serve
from tests.clients.tiny import POSITIONS, saved


def export_llama(folder):
    sizes = {"intermediate_size": 128, "max_position_embeddings": POSITIONS}
    source = saved(folder, transformers.LlamaForCausalLM, num_key_value_heads=1, **sizes)
    places = ["-i", source, "-o", folder, "-c", f"{folder}-cache"]
    options = ["-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
    with mock.patch.object(sys, "argv", ["builder", *places, *options]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def generate(folder, prompts, text):
    """Return the logits while each prompt goes on with `text`, a token at a time."""
    model = genai.Model(folder)
    tokenizer, logits = genai.Tokenizer(model), []
    for prompt in prompts:
        generator = genai.Generator(model, genai.GeneratorParams(model))
        for tokens in [tokenizer.encode(prompt), *tokenizer.encode(text)[:, None]]:
            generator.append_tokens(tokens)
            logits.append(generator.get_logits().ravel().tolist())
    return logits


if __name__ == "__main__":
    serve(export_llama, generate)
