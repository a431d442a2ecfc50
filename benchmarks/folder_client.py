"""Generate with optimum, as a folder's user does. It runs in optimum's own environment.

python folder_client.py KIND INPUTS.json FOLDER... prints each folder's texts and seconds as JSON.
"""

import json
import sys
import time
from pathlib import Path

import onnxruntime
import soundfile
import transformers
from optimum import onnxruntime as optimum
from scipy import signal

MODELS = {
    "speech": optimum.ORTModelForSpeechSeq2Seq,
    "text": optimum.ORTModelForSeq2SeqLM,
    "causal": optimum.ORTModelForCausalLM,
}
TIMED = 8  # generations of a fixed length, in turns


def generator(kind, folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = MODELS[kind].from_pretrained(folder, session_options=options)
    if kind == "text":  # optimum derives the wrong head size for Flan-T5-small
        model.decoder.embed_size_per_head = model.config.d_kv
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def generate(given, **limits):
        if kind == "speech":
            wave, rate = soundfile.read(given)
            wide = signal.resample_poly(wave, 16000, rate)
            inputs = processor(wide, sampling_rate=16000, return_tensors="pt")
        else:
            inputs = processor(given, return_tensors="pt")
        start = time.perf_counter()
        tokens = model.generate(**inputs, do_sample=False, **{"max_new_tokens": 48, **limits})
        return processor.decode(tokens[0], skip_special_tokens=True), time.perf_counter() - start

    return generate


if __name__ == "__main__":
    kind, listing, *folders = sys.argv[1:]
    inputs, generators = (
        json.loads(Path(listing).read_text()),
        [generator(kind, x) for x in folders],
    )
    texts = [[generate(given)[0] for given in inputs] for generate in generators]
    length = {"min_new_tokens": 24, "max_new_tokens": 24}
    turns = [[generate(given, **length)[1] for generate in generators] for given in inputs[:TIMED]]
    print(json.dumps({"texts": texts, "seconds": list(map(sum, zip(*turns, strict=True)))}))
