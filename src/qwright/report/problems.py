"""A target's check in a few lines, for reports whose main subject is something else."""

from qwright.report.records import CheckReport, Problem
from qwright.report.wording import counted, listed

GRAVE = ("fails", "wrong")


def described(problem: Problem) -> str:
    subject = counted(len(problem.nodes), f"{problem.operator} node")
    return f"{subject if problem.nodes else problem.operator}: {problem.reason}"


def fallen(check: CheckReport) -> int:
    return sum(len(problem.nodes) for problem in check.fallbacks)


def check_warnings(check: CheckReport | None, target: str | None) -> list[str]:
    if check is None:
        return []
    warnings = [f"On {target}, {described(p)}." for p in check.findings if p.effect != "slow"]
    if check.fallbacks:
        operators = listed(dict.fromkeys(problem.operator for problem in check.fallbacks), 4)
        warnings.append(
            f"On {target}, the CPU is left {counted(fallen(check), 'node')} ({operators})."
            f" `qwright check --target {target}` says why."
        )
    return warnings
