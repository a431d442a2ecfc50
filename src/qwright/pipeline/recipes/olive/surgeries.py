"""The surgeons of Olive's GraphSurgeries pass that have a counterpart."""

from dataclasses import dataclass

from qwright.pipeline.recipes.olive.findings import nearest, setting
from qwright.pipeline.recipes.olive.options import Json
from qwright.pipeline.recipes.olive.steps import Call


@dataclass(frozen=True)
class Surgeon:
    how: str  # the note that it gets
    command: str | None = None
    allow: str | None = None


_RULES = "qwright's default rules run as well"
SURGEONS = {
    "InferShapes": Surgeon("qwright infers shapes in its own way", "shapes"),
    "RemoveInitializerFromInputs": Surgeon(_RULES, "optimize", "freeze-default-input"),
    "RemoveQDQ": Surgeon(f"weights stay quantized, and {_RULES}", "optimize", "strip-qdq"),
    "MatMulAddToGemm": Surgeon(f"only products of matrices are fused, and {_RULES}", "optimize"),
    "GemmToMatMulAdd": Surgeon("a Gemm stays, since qwright quantizes it as it does a MatMul"),
    "ReplaceAttentionMaskValue": Surgeon("only a pass that needs it clamps a mask, in its own way"),
    "RemoveShapes": Surgeon("the shapes of inner tensors are not removed"),
}


def operate(call: Call) -> list[Json]:
    steps = []
    for surgery in call["surgeries"] or ():
        name = str(surgery.get("surgeon"))
        subject = setting("surgeon", surgery.get("surgeon"))
        surgeon = next((s for known, s in SURGEONS.items() if known.lower() == name.lower()), None)
        if surgeon is None:
            reason = (
                f"qwright has no counterpart{nearest(name, SURGEONS)}, so run it in Olive first"
            )
            call.findings.refuse(subject, reason)
            continue
        call.findings.note(subject, surgeon.how)
        for key in sorted(surgery.keys() - {"surgeon"}):
            call.findings.note(f"{name}.{key}", "qwright does not read a surgeon's parameters")
        if surgeon.command == "optimize":
            allow = [surgeon.allow] if surgeon.allow else []
            steps.append(call.step("optimize", allow=allow, target=call.workflow.target))
        elif surgeon.command:
            steps.append(call.step(surgeon.command))
    return steps
