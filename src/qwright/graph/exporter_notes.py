"""What an exporter wrote beside the nodes, such as the Python stack trace of each."""

import onnx_ir as ir

from qwright.graph.walk import all_graphs, values_of

_KEYS = ("pkg.torch.", "pkg.onnxscript.", "namespace")
_IN_A_STACK_TRACE = ".py("  # as older versions of torch write them


def drop_exporter_notes(model: ir.Model) -> int:
    """Return about how many bytes they took. The model's own metadata stays."""
    dropped = 0
    for graph in all_graphs(model):
        for holder in (graph, *graph, *values_of(graph)):
            notes = holder.metadata_props
            for key in [key for key in notes if key.startswith(_KEYS)]:
                dropped += len(key) + len(notes.pop(key))
        for node in graph:
            if node.doc_string and _IN_A_STACK_TRACE in node.doc_string:
                dropped, node.doc_string = dropped + len(node.doc_string), None
    return dropped
