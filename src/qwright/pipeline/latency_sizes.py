"""`--latency-at`: hold the sizes against a model's inputs, without running it."""

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from qwright.graph.bundle import Bundle
from qwright.graph.walk import required_inputs
from qwright.report import InputError, byte_size, listed, unknown_name
from qwright.runtime.data import fixed_size
from qwright.runtime.generate import MAX_GENERATED_BYTES
from qwright.runtime.resizing import DimNames, Shape, shapes_at, sizes_in, token_count
from qwright.runtime.signature import InputRole, Signature
from qwright.shapes.declared import dim_name, input_symbols, name_of_unnamed
from qwright.shapes.dim import substitute
from qwright.shapes.fixing import open_dims

Sizes = Mapping[str, int]


def spelled(sizes: Sizes) -> str:
    return " ".join(f"--latency-at {name}={size}" for name, size in sizes.items())


def dim_names(model: ir.Model) -> DimNames:
    """Return the names of the inputs' open dims as `--dim` has them. A formula is none."""
    free = set(open_dims(model))
    return {
        str(value.name): {
            axis: name
            for axis, dim in enumerate(value.shape or ())
            if fixed_size(dim) is None
            and (name := dim_name(dim) or name_of_unnamed(value, axis)) in free
        }
        for value in required_inputs(model)
        if isinstance(value.type, ir.TensorType)
    }


def check_sizes(
    sizes: Sizes, model: ir.Model, signature: Signature, config: Mapping[str, Any]
) -> None:
    """Refuse a dim that is not open, and sizes that are too large whatever the other dims are."""
    _require_open(sizes, model)
    smallest = {
        name: tuple(size or 1 for size in one.sizes) for name, one in signature.inputs.items()
    }
    names = dim_names(model)
    empty = {
        x: 0 for name in signature.inputs_in(InputRole.CACHE) for x in names.get(name, {}).values()
    }
    shapes = shapes_at(smallest, names, {**empty, **sizes}, signature)
    require_within_limits(sizes, shapes, model, signature, config)


def shapes_for(
    sizes: Sizes, shapes: Mapping[str, Shape], model: ir.Model, signature: Signature
) -> dict[str, Shape]:
    """Return a sample's shapes at these sizes, with each dim such as `2*n` that follows."""
    names = dim_names(model)
    new, symbols = (
        shapes_at(shapes, names, sizes, signature),
        input_symbols(model, expressions=True),
    )
    known = sizes_in(new, names)
    # Exporters call a cache's mask `past + 1`, however many tokens are new.
    for value in (x for x in model.graph.inputs if x.name in new.keys() - signature.masks):
        shape = list(new[name := str(value.name)])
        for axis, dim in enumerate(value.shape or ()):
            if (
                axis not in names.get(name, {})
                and (size := symbols.get(dim_name(dim) or "")) is not None
            ):
                found = substitute(size, known)
                shape[axis] = max(found, 0) if isinstance(found, int) else shape[axis]
        new[name] = tuple(shape)
    return new


def require_within_limits(
    sizes: Sizes,
    shapes: Mapping[str, Shape],
    model: ir.Model,
    signature: Signature,
    config: Mapping[str, Any],
) -> None:
    """Refuse inputs with more tokens than the model has positions, or too many bytes."""
    tokens, most = token_count(shapes, signature), _positions(signature, config)
    if most is not None and tokens > most:
        raise InputError(
            f"{spelled(sizes)} makes {tokens:,} tokens, and the model has positions for {most:,}."
            " Give fewer."
        )
    nbytes = sum(
        math.prod(shapes[str(value.name)]) * value.type.dtype.numpy().itemsize
        for value in model.graph.inputs
        if value.name in shapes and isinstance(value.type, ir.TensorType)
    )
    if nbytes > MAX_GENERATED_BYTES:
        raise InputError(
            f"{spelled(sizes)} makes inputs of {byte_size(nbytes)}, past the limit of"
            f" {byte_size(MAX_GENERATED_BYTES)}. Give smaller sizes."
        )


def with_unnamed_alike(sizes: Sizes, model: ir.Model) -> Sizes:
    """Give the size of an unnamed dim to those on the same axis of the other inputs too."""
    unnamed = {
        name_of_unnamed(value, axis): axis
        for value in required_inputs(model)
        for axis, dim in enumerate(value.shape or ())
        if fixed_size(dim) is None and not dim_name(dim)
    }
    by_axis = {unnamed[name]: size for name, size in sizes.items() if name in unnamed}
    return {**{name: by_axis[axis] for name, axis in unnamed.items() if axis in by_axis}, **sizes}


def sizes_by_graph(sizes: Sizes, models: Mapping[str, ir.Model]) -> dict[str, Sizes]:
    """Give each graph the sizes of its own dims, and check them all before any is worked on."""
    own = {file: _open_dims(model) for file, model in models.items()}
    known = list(dict.fromkeys(name for names in own.values() for name in names))
    for name in sizes:
        if name not in known:
            raise _unknown(name, known)
    shares = {file: {x: size for x, size in sizes.items() if x in own[file]} for file in models}
    for file, share in shares.items():
        if share:
            check_sizes(share, models[file], Signature.of(models[file]), {})
    return dict(shares)


def sizes_by_file(sizes: Sizes, bundle: Bundle) -> dict[str, Sizes]:
    if not sizes:
        return dict.fromkeys(bundle.graphs, sizes)
    return sizes_by_graph(sizes, {file: source.load() for file, source in bundle.graphs.items()})


def require_symbolic(sizes: Sizes, original: ir.Model, fixed: ir.Model, by: str) -> None:
    """Refuse a dim that is open in `original` and no longer in `fixed`."""
    closed = set(_open_dims(original)) - set(_open_dims(fixed))
    for name in sizes:
        if name in closed:
            raise InputError(
                f"'{name}' is fixed by {by}, and time is measured at that size."
                f" Leave out {spelled({name: sizes[name]})}."
            )


def _open_dims(model: ir.Model) -> list[str]:
    return list(dict.fromkeys(x for axes in dim_names(model).values() for x in axes.values()))


def _require_open(sizes: Sizes, model: ir.Model) -> None:
    known = _open_dims(model)
    fixed = {
        name_of_unnamed(value, axis): size
        for value in required_inputs(model)
        for axis, dim in enumerate(value.shape or ())
        if (size := fixed_size(dim)) is not None
    }
    for name in (name for name in sizes if name not in known):
        if name in fixed:
            raise InputError(
                f"'{name}' is fixed at {fixed[name]} in the model."
                f" Leave out {spelled({name: sizes[name]})}."
            )
        raise _unknown(name, known)


def _unknown(name: str, known: list[str]) -> InputError:
    way_out = (
        f"--latency-at takes: {listed(known, limit=20)}."
        if known
        else "The model's sizes are all fixed: leave out --latency-at."
    )
    return unknown_name("symbolic dim", name, known, way_out)


def _positions(signature: Signature, config: Mapping[str, Any]) -> int | None:
    """Return the most tokens that the graph takes or, if it does not show that, the config."""
    fed = (signature.inputs[name].table_rows for name in signature.inputs_in(InputRole.POSITIONS))
    stated = (config.get(key) for key in ("max_position_embeddings", "n_positions"))
    shown = min(filter(None, (signature.max_tokens, *fed)), default=None)
    return shown or next((x for x in stated if isinstance(x, int) and x > 0), None)
