"""Tiny models with random weights, as transformers saves them. Runs in a client's Python."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
IDS = {token: index for index, token in enumerate([*SPECIAL.values(), *BYTES])}
VOCABULARY = {"vocab_size": len(IDS)} | {
    f"{role}_id": IDS[token] for role, token in SPECIAL.items() if role != "unk_token"
}
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
POSITIONS = 64


def saved(folder, kind, template="$A", **settings):
    """Save a new model and its tokenizer beside `folder`, and return where."""
    source = f"{folder}-torch"
    torch.manual_seed(0)
    kind(kind.config_class(**VOCABULARY, **SIZES, **settings)).save_pretrained(source)
    tokenizer = Tokenizer(models.BPE(IDS, merges=[]))  # GenAI reads no WordLevel
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    marks = [(token, IDS[token]) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=POSITIONS,
        **SPECIAL,
    ).save_pretrained(source)
    return source
