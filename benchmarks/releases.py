"""Hold the report's oldest ONNX Runtime against real releases: load, run, and compare values.

Usage: python -m benchmarks.releases [--folder build/releases] [--write-kernels] [GROUP ...]

Missing releases are installed into the folder. It exits with 1 if a model that the newest runs
does not run alike on the release that is named for it, or on a later one.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks import release_cases, release_worker
from benchmarks.harness import print_setting, print_table
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.summary import summarize
from qwright.targets import releases

MINORS = range(releases.OLDEST, releases.NEWEST + 1)
GROUPS = ("versions", "results", "transformers", "contrib", "standard")


def installed(folder, name, requirement):
    if not (folder / name).exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder / name, requirement], check=True)
    return str(folder / name)


def worker(folder, minor, task, lines=()):
    """What the worker prints under the first published patch of a release."""
    version = f"1.{minor}.{int(minor == 24)}"
    paths = [installed(folder, version, f"onnxruntime=={version}")]
    if minor < 19:
        paths.append(installed(folder, "numpy1", "numpy==1.26.4"))
    return subprocess.run(
        [sys.executable, "-P", release_worker.__file__, task],
        input="\n".join(map(str, lines)),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        check=False,
    ).stdout


def outcomes(folder, minor, models):
    found = []
    while len(found) < len(models):
        printed = worker(folder, minor, "run", models[len(found) :]).splitlines()
        found += [line.removeprefix("outcome: ") for line in printed if line.startswith("outcome")]
        found += ["it crashes"] * (len(found) < len(models))
    return found


def since(minors):
    """The oldest release from which every one is among these."""
    return next((m for m in MINORS if set(range(m, MINORS.stop)) <= set(minors)), None)


def registry(folder, minor):
    """For each version of each operator with a kernel, the types that each slot is limited to."""
    dump, found = json.loads(worker(folder, minor, "kernels")), {}
    schemas = collections.defaultdict(dict)
    for domain, name, version, slots in dump["schemas"]:
        schemas[domain, name][version] = slots
    for domain, name, (first, last), limits in dump["kernels"]:
        operator = f"{domain}.{name}".lstrip(".")
        if domain and operator not in releases.CONTRIB:
            continue
        for version, slots in schemas[domain, name].items():
            if version == first or first < version <= last < 2**31 - 1:
                types = found.setdefault((operator, version), {})
                by_need = sorted(slots, key=lambda slot: slots[slot][1] == "Optional")
                for slot in by_need:
                    if (parameter := slots[slot][0]) in limits:
                        names = {t[7:-1] for t in limits[parameter] if t.startswith("tensor")}
                        types.setdefault(slot, (parameter, set()))[1].update(names)
    return found


def write_kernels(folder):
    registries = {minor: registry(folder, minor) for minor in MINORS}
    table = collections.defaultdict(dict)
    for key, slots in sorted(registries[releases.NEWEST].items()):
        having = {minor: found[key] for minor, found in registries.items() if key in found}
        entry = {"since": since(having)}
        firsts = {parameter: slot for slot, (parameter, _) in reversed(slots.items())}
        for slot in sorted(firsts.values()):
            by_release = collections.defaultdict(list)
            for name in sorted(slots[slot][1]):
                minors = [m for m, s in having.items() if slot not in s or name in s[slot][1]]
                by_release[since(minors)].append(name)
            entry[slot] = {minor: " ".join(by_release[minor]) for minor in sorted(by_release)}
        table[key[0]].setdefault(json.dumps(entry), []).append(key[1])
    lines = [
        f"{json.dumps(operator)}: "
        + json.dumps({" ".join(map(str, v)): json.loads(entry) for entry, v in entries.items()})
        for operator, entries in table.items()
    ]
    releases.KERNELS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def saved(group, scratch):
    """The name, file and named release of each model, beside what the installed runtime gives."""
    for index, (name, model, feed) in enumerate(getattr(release_cases, group)()):
        onnx.save(model, path := f"{scratch}/{group}{index}.onnx")
        try:
            expected = release_worker.outputs(path, feed)
        except Exception:  # the runtime's errors have no other common base
            if group == "standard" and not is_valid(model):
                continue
            expected = []
        np.savez(f"{path}.in.npz", **feed)
        np.savez(f"{path}.out.npz", *expected)
        named = summarize(Skeleton.of(ir.from_proto(model)), None, 0).min_onnxruntime
        yield name, path, named and int(named.split(".")[1])


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def check(group, folder, verbose):
    with tempfile.TemporaryDirectory() as scratch:
        names, paths, claims = zip(*saved(group, scratch), strict=True)
        found = {minor: outcomes(folder, minor, paths) for minor in MINORS}
    counts = collections.Counter()
    for index, (name, named) in enumerate(zip(names, claims, strict=True)):
        real = since([minor for minor in MINORS if found[minor][index] == "ok"])
        if named is None or named == real:
            kind = "exact" if named else "none named" if real else "none runs it"
        elif real is None:  # which the report's verification tells
            kind = "none runs it"
        else:
            kind = "later than needed" if named > real else "too old"
        counts[kind] += 1
        if verbose or kind == "too old":
            why = found.get((real or MINORS.stop) - 1, {index: ""})[index]
            print(f"{kind}: {name}: named {named}, runs from {real}; {why}")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS)
    parser.add_argument("--folder", type=Path, default=Path("build/releases"))
    parser.add_argument("--write-kernels", action="store_true", help="write the table of kernels")
    parser.add_argument("--verbose", action="store_true", help="print every model")
    options = parser.parse_args()
    if options.write_kernels:
        return write_kernels(options.folder)
    print_setting()
    counts = {group: check(group, options.folder, options.verbose) for group in options.groups}
    kinds = "exact", "later than needed", "none named", "none runs it", "too old"
    rows = [[group, c.total(), *(c[kind] for kind in kinds)] for group, c in counts.items()]
    print_table(["group", "models", *kinds], rows)
    return int(any(c["too old"] for c in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
