"""The tasks, and the guess at a model's."""

import re
from collections.abc import Iterator
from dataclasses import replace

from qwright.report import InputError, listed, unknown_name
from qwright.runtime.signature import Head, InputRole
from qwright.verification.tasks.audio import Audio
from qwright.verification.tasks.classification import Classification
from qwright.verification.tasks.detection import Detection
from qwright.verification.tasks.embedding import Embedding
from qwright.verification.tasks.language import Generation, Language
from qwright.verification.tasks.ranking import Ranking
from qwright.verification.tasks.segmentation import Segmentation
from qwright.verification.tasks.task import Evidence, Score, Task
from qwright.verification.tasks.transcription import Transcription

__all__ = ["TASKS", "Evidence", "Language", "Score", "Task", "choose_task", "task_named"]

# In the order in which they are tried: the more particular layouts first.
_KINDS = (Language, Generation, Detection, Segmentation, Transcription, Audio, Classification)
TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (*_KINDS, Embedding, Ranking, Task)}

# By the end of an architecture's name in transformers.
_ARCHITECTURES: dict[str, tuple[type[Task], ...]] = {
    "Classification|QuestionAnswering|MultipleChoice": (Classification, Ranking),
    "CTC": (Transcription,),
    "ObjectDetection": (Detection,),
    "SemanticSegmentation": (Segmentation,),
}
_NOUNS = {InputRole.IMAGE: "image", InputRole.SOUND: "recording", InputRole.IDS: "text"}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise unknown_name("task", name, TASKS)
    return TASKS[name]


def choose_task(evidence: Evidence, name: str | None = None) -> Task:
    """Return the task of this name or, without one, the first that the evidence shows."""
    if name is None:
        task = next(_guesses(evidence), Task())
    elif (fitted := task_named(name).fit(evidence)) is not None:
        task = replace(fitted, found_from="--task names it")
    else:
        shapes = (f"'{n}' {list(array.shape)}" for n, array in evidence.tensors.items())
        raise InputError(
            f"The task {name} needs {TASKS[name].needs}, and the model gives"
            f" {listed(shapes) or 'no tensor that can be judged'}. Choose another --task."
        )
    nouns = (noun for role, noun in _NOUNS.items() if evidence.reads(role))
    return replace(task, noun=next(nouns, task.noun)) if task.noun == Task.noun else task


def _guesses(evidence: Evidence) -> Iterator[Task]:
    """A config says what was trained, which an export without the head no longer is."""
    if "pooling" in evidence.config and (pooled := Embedding.fit(evidence)):
        yield replace(pooled, found_from=f"sentence-transformers pools by {pooled.pooling}")
    architectures = evidence.config.get("architectures")
    for architecture in architectures if isinstance(architectures, list) else ():
        for ending, kinds in _ARCHITECTURES.items():
            for kind in kinds if re.search(f"For.*({ending})$", str(architecture)) else ():
                task = kind.fit(evidence)
                if task and evidence.signature.outputs[task.outputs[0]].head is not Head.NORM:
                    yield replace(task, found_from=f"config.json names {architecture}")
    for kind in TASKS.values():
        if (task := kind.fit(evidence)) and (clue := task.clue(evidence)):
            yield replace(task, found_from=clue)
