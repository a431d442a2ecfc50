"""The float16 WebGPU SmolLM2 through an Olive workflow that casts its logits to float32."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness, models

PROMPT = np.arange(1000, 1016)[None]


def write_workflow(model, folder, *, sidecar):
    accelerator = {"device": "gpu", "execution_providers": ["WebGpuExecutionProvider"]}
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": str(model)},
        "systems": {"web": {"type": "LocalSystem", "accelerators": [accelerator]}},
        "target": "web",
        "passes": {"cast": {"type": "OnnxIOFloat16ToFloat32", "save_as_external_data": sidecar}},
        "output_dir": str(folder / "out"),
    }
    (path := folder / "workflow.json").write_text(json.dumps(workflow))
    return path


def answers(model):
    """The outputs by name for one prompt and an empty cache, and the type of each input."""
    running = harness.session(model, optimized=False)
    config = json.loads((models.smollm2_fp16().parent / "genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float16)
    text = {"input_ids": PROMPT, "attention_mask": np.ones_like(PROMPT)}
    feed = {value.name: text.get(value.name, empty) for value in running.get_inputs()}
    names = [value.name for value in running.get_outputs()]
    outputs = dict(zip(names, running.run(names, feed), strict=True))
    return outputs, {value.name: value.type for value in running.get_inputs()}


def print_interface(before, after):
    (wanted, _), (found, inputs) = answers(before), answers(after)
    logits, original = found.pop("logits"), wanted.pop("logits")
    past = [kind for name, kind in inputs.items() if name.startswith("past")]
    halves = past.count("tensor(float16)") + sum(x.dtype == np.float16 for x in found.values())
    # The CPU provider computes float16 in float32, and skips the rounding before a Cast to float32.
    rows = [
        ["type of the logits", f"{original.dtype} before, {logits.dtype} after"],
        [
            "logits equal as the CPU provider gives them",
            f"{np.sum(logits == original):,} of {logits.size:,}",
        ],
        ["equal once rounded to float16", f"{np.sum(logits.astype(np.float16) == original):,}"],
        ["cache inputs and outputs in float16", f"{halves} of {len(past) + len(found)}"],
        ["cache outputs that are equal", sum(np.array_equal(found[k], wanted[k]) for k in wanted)],
    ]
    harness.print_table(["", "result"], rows)


def main():
    harness.print_setting("qwright")
    model = models.smollm2_fp16()
    imports = harness.run_command([sys.executable, "-c", "import qwright; qwright.cast_io"])
    rows = [["Python with qwright imported", "", f"{imports.peak_mb:.0f}"]]
    with tempfile.TemporaryDirectory() as name:
        for label, sidecar, options in (
            ("one file, --no-verify", False, ["--no-verify"]),
            ("sidecar, --no-verify", True, ["--no-verify"]),
            ("sidecar, verified", True, []),
        ):
            workflow = write_workflow(model, Path(name), sidecar=sidecar)
            command = [sys.executable, "-m", "qwright", "run", workflow, "--no-cache", *options]
            cost = harness.run_command(command)
            rows.append([label, f"{cost.seconds:.1f}", f"{cost.peak_mb:.0f}"])
        print_interface(model, Path(name, "out", "model.onnx"))
    print(f"The model and its weights take {harness.megabytes(model):.0f} MB.\n")
    harness.print_table(["run", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
