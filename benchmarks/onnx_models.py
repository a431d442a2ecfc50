"""Run ONNX's own test models through every command, and count crashes and false refusals.

A refusal is false if ONNX Runtime runs the model. Three kinds are counted apart: that there is
nothing to convert, that the model's own sample is useless as data, and that there is no conversion
to the opset that --opset or bfloat16 asks for.
"""

import argparse
import re
import sys
import time
from collections import Counter

from benchmarks.harness import print_setting, print_table
from tests.onnx_models.commands import COMMANDS, FAULTS, Outcome, outcomes
from tests.support import operator_cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="", help="a pattern for the models' names")
    parser.add_argument("--commands", default="", help="a pattern for the commands' names")
    parser.add_argument("--verbose", action="store_true", help="print every outcome")
    options, start = parser.parse_args(), time.monotonic()
    cases = [case for case in operator_cases() if re.search(options.models, case.name)]
    commands = [name for name in COMMANDS if re.search(options.commands, name)]
    print_setting("onnx")
    counts = Counter()
    for case in cases:
        for command, outcome, message in outcomes(case, commands):
            counts[command, outcome] += 1
            if options.verbose or outcome in FAULTS:
                print(f"{outcome} | {case.name} | {command} | {message}", flush=True)
    rows = [(name, *(counts[name, outcome] for outcome in Outcome)) for name in commands]
    print_table(("command", *Outcome), rows)
    faults = sum(count for (_, outcome), count in counts.items() if outcome in FAULTS)
    seconds = time.monotonic() - start
    print(f"{len(cases):,} models, {counts.total():,} runs in {seconds:.0f} s: {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
