"""The kernels beside ONNX Runtime, NumPy and a plain pass over the same bytes.

All write into an array that already exists, so no time goes to the allocator. `--width` holds
qwright and the plain pass to one width of x86's vectors. ONNX Runtime and NumPy keep their widest.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding
import ml_dtypes
import numba
import numpy as np
import onnx
import onnxruntime as ort

from benchmarks import harness
from qwright import kernels

COLUMNS, BLOCK = 4096, 32
LAYOUTS = {
    "per tensor": (None, 0),
    "per axis, first": (0, 0),
    "per axis, last": (1, 0),
    "blocks, first": (0, BLOCK),
    "blocks, last": (1, BLOCK),
}
TYPES = {
    "int8": ("float32", "int8"),
    "uint16": ("float32", "uint16"),
    "int4": ("float32", "int4"),
    "float8": ("float32", "float8_e4m3fn"),
    "float16": ("float16", "int8"),
}

# The feature that each width needs, and those that have to be off. 128 bits is SSE, without F16C.
WIDTHS = {
    128: ("sse2", ("avx", "f16c", "fma", "vaes", "vpclmul", "xop", "amx", "sha512", "sm3", "sm4")),
    256: ("avx2", ("avx512", "avx10", "evex", "amx")),
    512: ("avx512f", ()),
}


@numba.njit(nogil=True)
def copy_narrowing_or_widening(x, out):
    for index in range(x.size):
        out[index] = x[index]


def plain_pass(x, out, pool, threads):
    x, out = (np.array_split(a.ravel().view(f"u{a.itemsize}"), threads) for a in (x, out))
    others = pool.map(copy_narrowing_or_widening, x[1:], out[1:])
    copy_narrowing_or_widening(x[0], out[0])
    list(others)


def with_numpy(operator, x, scale, zero, axis, block, out):
    if block:
        shape = [*x.shape[:axis], -1, block, *x.shape[axis + 1 :]]
        x, out = x.reshape(shape), out.reshape(shape)
    if axis is not None:
        scale, zero = (np.expand_dims(p, axis + 1 if block else 1 - axis) for p in (scale, zero))
    if operator == "DequantizeLinear":
        np.multiply(x.astype("f") - zero.astype("f"), scale, out=out, casting="unsafe")
    elif "int" in out.dtype.name:
        info = ml_dtypes.iinfo(out.dtype)
        out[...] = np.clip(np.rint(x / scale) + zero.astype(x.dtype), info.min, info.max)
    else:
        highest = float(ml_dtypes.finfo(out.dtype).max)
        out[...] = np.clip(x / scale, -highest, highest)


def with_onnx_runtime(operator, x, scale, zero, axis, block, out, threads):
    """A function that runs the operator, and one that tells whether it gave the bits of `out`."""
    helper, tensor = onnx.helper, onnx.numpy_helper.from_array
    types = [helper.np_dtype_to_tensor_dtype(a.dtype) for a in (x, out)]
    ends = [
        [helper.make_tensor_value_info(n, t, x.shape)] for n, t in zip("xy", types, strict=True)
    ]
    node = helper.make_node(operator, ["x", "s", "z"], ["y"], axis=axis or 0, block_size=block)
    graph = helper.make_graph([node], "g", *ends, [tensor(scale, "s"), tensor(zero, "z")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)], ir_version=13)
    session = harness.session(model.SerializeToString(), threads=threads)
    source, target = (ort.OrtValue.ortvalue_from_shape_and_type(x.shape, t) for t in types)

    def stored(array):
        return (kernels.pack(array) if array.dtype == "int4" else array).tobytes()

    ctypes.memmove(source.data_ptr(), stored(x), source.tensor_size_in_bytes())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    return (
        lambda alive=source: session.run_with_iobinding(binding),
        lambda: ctypes.string_at(target.data_ptr(), target.tensor_size_in_bytes()) == stored(out),
    )


def measure(operator, x, scale, zero, axis, block, out, threads, rounds, clock):
    ours = kernels.quantize_linear if operator == "QuantizeLinear" else kernels.dequantize_linear
    arguments, spare = (operator, x, scale, zero, axis, block), np.empty_like(out)
    where = {"axis": axis or 0, "block_size": block, "threads": threads}
    run_rival, same_bits = with_onnx_runtime(*arguments, out, threads)
    with ThreadPoolExecutor() as pool:
        runs = {
            "qwright": lambda: ours(x, scale, zero, out=out, **where),
            "plain": lambda: plain_pass(x, spare, pool, threads),
            "ORT": run_rival,
        }
        times = harness.interleaved_ms(runs, rounds, clock)
    times |= harness.interleaved_ms({"NumPy": lambda: with_numpy(*arguments, spare)}, 1, clock)
    return times, same_bits()


def cases(name, data, *timing):
    real, storage = TYPES[name]
    x, rng = data.astype(real, copy=False), np.random.default_rng(1)
    codes, back = np.empty(x.shape, storage), np.empty_like(x)
    for layout, (axis, block) in LAYOUTS.items():
        blocked = [size // BLOCK if index == axis else size for index, size in enumerate(x.shape)]
        shape = () if axis is None else blocked if block else x.shape[axis]
        scale = np.asarray(rng.uniform(0.01, 0.5, shape), real)
        zero = np.asarray(rng.integers(1 if name == "float8" else 7, size=shape), storage)
        common = (scale, zero, axis, block)
        yield "Q", layout, *measure("QuantizeLinear", x, *common, codes, *timing)
        yield "DQ", layout, *measure("DequantizeLinear", codes, *common, back, *timing)


def features_by_width():
    """Return LLVM's features for each vector width that this machine has."""
    own = llvmlite.binding.get_host_cpu_features()
    return {
        bits: ",".join(
            f"{'+' if on and not x.startswith(off) else '-'}{x}" for x, on in own.items()
        )
        for bits, (needed, off) in WIDTHS.items()
        if own.get(needed)
    }


def run_at_widths(parser, options):
    """numba reads its features once, so each width has a process."""
    known = features_by_width()
    if not (widths := [bits for bits in known if options.width in ("all", str(bits))]):
        parser.error(f"this machine's widths are {list(known)}")
    counts = [f"--{name}={getattr(options, name)}" for name in ("threads", "rows", "rounds")]
    counts += ["--cpu-time"] * options.cpu_time
    for bits in widths:
        print(f"{bits}-bit vectors", flush=True)
        command = [sys.executable, "-m", "benchmarks.kernels", *options.types, *counts]
        subprocess.run(command, env=os.environ | {"NUMBA_CPU_FEATURES": known[bits]}, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(TYPES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--width", choices=["all", *map(str, WIDTHS)], help="in bits")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine; one thread")
    options = parser.parse_args()
    if options.cpu_time and options.threads > 1:
        parser.error("--cpu-time sees only one thread")
    clock = time.thread_time if options.cpu_time else time.perf_counter
    if options.width:
        run_at_widths(parser, options)
        return
    harness.print_setting("numba", "numpy")
    data = np.random.default_rng(0).standard_normal((options.rows, COLUMNS), np.float32)
    rows, summary = [], []
    for name in options.types:
        results = list(cases(name, data, options.threads, options.rounds, clock))
        rows += [
            [name, way, layout, *(f"{ms:.1f}" for ms in times.values())]
            for way, layout, times, _ in results
        ]
        shares = {
            k: [t["qwright"] / t[k] for *_, t, _ in results] for k in ("ORT", "plain", "NumPy")
        }
        summary.append(
            [
                name,
                f"{sum(same for *_, same in results)} of {len(results)}",
                *(f"{1 / statistics.geometric_mean(shares[k]):.1f}" for k in ("ORT", "NumPy")),
                *(f"{max(shares[k]):.2f}" for k in ("ORT", "plain")),
            ]
        )
    harness.print_table(["type", "", "layout", "qwright, ms", "plain pass", "ORT", "NumPy"], rows)
    headers = ["same bits as ORT", "times as fast as ORT", "as NumPy", "worst share of ORT's time"]
    harness.print_table(["type", *headers, "of a plain pass"], summary)


if __name__ == "__main__":
    main()
