"""Export and load folders with optimum and sentence-transformers."""

from pathlib import Path

import onnx
import transformers
from optimum import onnxruntime
from optimum.exporters.onnx import main_export
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from tests.clients.serving import serve
from tests.clients.tiny import POSITIONS, SIZES, saved


def export_t5(folder):
    """With a merged decoder, and with the two that it was merged from."""
    sizes = {"d_kv": 32, "d_ff": 128, "num_decoder_layers": SIZES["num_hidden_layers"]}
    # With tied weights it only repeats its first token, and calibration sees no other.
    settings = {"tie_word_embeddings": False, "decoder_start_token_id": 0, "max_new_tokens": 8}
    source = saved(folder, transformers.T5ForConditionalGeneration, "$A </s>", **sizes, **settings)
    main_export(source, folder, task="text2text-generation-with-past", do_validation=False)


def export_gpt2(folder):
    source = saved(folder, transformers.GPT2LMHeadModel, n_positions=POSITIONS)
    main_export(source, folder, task="text-generation-with-past", do_validation=False)


def export_bert(folder):
    """With CLS pooling and a sidecar."""
    # With the usual, smaller weights, the first token's vector hardly depends on the text.
    settings = {"intermediate_size": 128, "initializer_range": 0.1}
    source = saved(folder, transformers.BertModel, "<s> $A </s>", **settings)
    modules = [Transformer(source), Pooling(SIZES["hidden_size"], pooling_mode="cls")]
    SentenceTransformer(modules=modules).save(source)
    SentenceTransformer(source, backend="onnx").save(folder)
    graph = Path(folder, "onnx/model.onnx")
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="model.onnx.data")


def generate(folder, kind, prompts, text):
    """Return the graphs that were loaded, and the logits while each prompt goes on with `text`."""
    model = getattr(onnxruntime, kind).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = tokenizer.encode(text, add_special_tokens=False)
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    steps = model.generate(
        **inputs,
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    graphs = sorted(part.path.name for part in getattr(model, "parts", [model]))
    return {"graphs": graphs, "logits": [step.tolist() for step in steps.logits]}


def embed(folder, texts):
    # Left to itself, it exports a graph anew if it finds none.
    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"export": False})
    return model.encode(texts).tolist()


if __name__ == "__main__":
    serve(export_t5, export_gpt2, export_bert, generate, embed)
