"""llama.cpp as a rival, for models of the Llama family. Its programs must be on the PATH."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


class LlamaCpp:
    """Converts a model to GGUF, and measures its importance matrix on a text file."""

    def __init__(self, repository, text, tokens, folder):
        self._network = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        self._names = gguf.get_tensor_name_map(
            gguf.MODEL_ARCH.LLAMA, self._network.config.num_hidden_layers
        )
        self._float, self._matrix = folder / "float.gguf", folder / "importance.gguf"
        self._repository, self._text, self._tokens = repository, text, tokens
        folder.mkdir(parents=True, exist_ok=True)

    def quantize(self, kind):
        """Return the file, which is made unless it exists."""
        if not self._matrix.exists():
            self._convert()
            sizes = "-c", self._tokens, "--no-ppl", "--process-output"
            run("llama-imatrix", "-m", self._float, "-f", self._text, "-o", self._matrix, *sizes)
        if not (path := self._float.with_stem(kind)).exists():
            run("llama-quantize", "--imatrix", self._matrix, self._float, path, kind)
        return path

    def logits(self, path):
        """Return a function of token ids that runs a file's weights in float32.

        That spares llama.cpp the error of its 8-bit activations and its float16 cache.
        """
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        weights = {}
        for name, stored, heads in self._parameters():
            values = np.array(gguf.dequantize(tensors[stored].data, tensors[stored].tensor_type))
            if heads:
                values = values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2)
            weights[name] = torch.from_numpy(values.reshape(self._shape(name)))

        @torch.no_grad()
        def forward(ids):
            found = torch.func.functional_call(self._network, weights, torch.tensor([ids]))
            return found.logits[0].numpy()

        return forward

    @staticmethod
    def tokens_a_second(path, prompt, decoded):
        """On one thread: for a prompt of this length, and for the tokens after it."""
        common = "llama-bench", "-m", path, "-t", 1, "-r", 3, "-o", "json"
        phases = ("-p", prompt, "-n", 0), ("-p", 0, "-n", decoded, "-d", prompt)
        return [json.loads(run(*common, *phase))[0]["avg_ts"] for phase in phases]

    def _shape(self, name):
        return self._network.get_parameter(name).shape

    def _parameters(self):
        """Yield each weight's two names, and its heads if llama.cpp interleaves their halves."""
        config = self._network.config
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        for name, _ in self._network.named_parameters():
            yield name, self._names.get_name(name, (".weight",)), heads.get(name.split(".")[-2])

    def _convert(self):
        config, writer = self._network.config, gguf.GGUFWriter(self._float, "llama")
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        self._add_vocabulary(writer)
        for name, stored, heads in self._parameters():
            values = self._network.get_parameter(name).detach().numpy()
            if heads:
                values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2)
            writer.add_tensor(stored, values.reshape(self._shape(name)))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _add_vocabulary(self, writer):
        path = Path(hf_hub_download(self._repository, "tokenizer.json"))
        tokenizer = json.loads(path.read_text("utf-8"))
        ids, special = tokenizer["model"]["vocab"], {x["id"] for x in tokenizer["added_tokens"]}
        kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(ids, key=ids.get))
        writer.add_token_types([kinds[index in special] for index in range(len(ids))])
        writer.add_token_merges(tokenizer["model"]["merges"])
        writer.add_bos_token_id(self._network.config.bos_token_id)
        writer.add_eos_token_id(self._network.config.eos_token_id)
        writer.add_add_bos_token(False)
