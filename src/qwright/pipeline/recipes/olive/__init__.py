"""Olive's workflows, as recipes. Nothing here imports onnx, so a cached rerun starts fast."""

from qwright.pipeline.recipes.olive.workflow import translate

__all__ = ["translate"]
