"""The nodes that find out, in each run, which tokens count, and that work on those alone.

Packed tokens have the shape [1, tokens, ...]. If all count, they keep [batch, length, ...].
"""

import functools
from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from qwright.graph.operators import MASKED_BRANCH, UNMASKED_BRANCH, producer, required
from qwright.rewrite.attention import HIDES, MaskedAttention
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.selections import Selection
from qwright.shapes.facts import Shape

SEQUENCE_LOOP_OPSET = 13
_SEES = -1000.0  # a query whose best bias is lower may spread its weight over hidden keys too
_FLOAT, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


def unexpanded(bias: ir.Value, edit: Editor) -> ir.Value:
    """Return the smallest tensor that has all the rows of a bias, and perhaps more."""
    while step := producer(bias, "Expand", "Gather", "Slice"):
        selection = Selection.of(step, edit)
        takes_queries = selection is not None and selection.axis == 2
        if edit.shapes[required(step)].rank != 4 or not (takes_queries or step.op_type == "Expand"):
            break
        bias = required(step)
    return bias


class Packing:
    """A token counts if a bias shows it to some query, or if it is `read`.

    All of a row do if one of its queries sees nothing. `tokens` is the batch and the length.
    """

    def __init__(
        self, build: Builder, tokens: Shape, biases: Sequence[ir.Value], read: Sequence[ir.Value]
    ) -> None:
        self._build, self._tokens, self._shape = build, tokens, build.shape(*tokens)
        sources = dict.fromkeys(unexpanded(bias, build.edit) for bias in biases)
        self._highest = {bias: build.reduce("ReduceMax", bias, 1, 2) for bias in sources}
        flags = [*read]
        for bias, highest in self._highest.items():
            weakest = build.reduce("ReduceMin", build.reduce("ReduceMax", bias, 3), 1, 2)
            is_blind = build.unsqueeze(build("Less", weakest, _SEES), 1)
            flags += [build("Greater", highest, HIDES), is_blind]
        self._kept = build("Expand", functools.reduce(self._either, flags), self._shape)
        self._ones = build("Cast", self._kept, to=_INT64)
        self._places = build.transpose(build("NonZero", self._kept), (1, 0))
        count = build("Gather", build("Shape", self._places), 0)
        # Not if it is empty, since Reshape takes a size of 0 for a copy.
        self._is_full = build("Equal", count, build("Max", build("Size", self._kept), 1))
        self._made: dict[object, ir.Value] = {}

    def pack(self, value: ir.Value, axis: int, rank: int) -> ir.Value:
        """Return the tokens that count, of a tensor that broadcasts to this rank."""
        build = self._build
        if (value, axis, rank) not in self._made:
            shape = build.edit.shapes.shape(value) or ()
            shape, order = (1,) * (rank - len(shape)) + shape, _tokens_second(axis, rank)
            whole = build.unsqueeze(value, *range(rank - (build.edit.shapes[value].rank or 0)))
            whole = build.transpose(whole, order)
            if (shape[0], shape[axis]) != self._tokens:
                whole = build("Expand", whole, build.shape(*self._tokens, *[1] * (rank - 2)))
            self._made[value, axis, rank] = build.transpose(
                build("GatherND", whole, self._coordinates), order
            )
        return self._made[value, axis, rank]

    def unpack(self, value: ir.Value, shape: Shape, axis: int, *, zeroed: bool) -> ir.Value:
        """Return packed tokens in their first `shape`. The others are zero, or of their row."""
        build, order = self._build, _tokens_second(axis, len(shape))
        rest = [size for size in (shape[x] for x in order[2:]) if isinstance(size, int)]
        rows, indices = build("Reshape", build.transpose(value, order), [-1, *rest]), self._indices
        if zeroed:
            rows = build("Pad", rows, [0] * (len(rest) + 1) + [1] + [0] * len(rest))
            indices = build("Where", self._kept, indices, -1)
        return build.transpose(build("Gather", rows, indices), order)

    def attend(
        self, attention: MaskedAttention, packed: Sequence[bool], widths: Sequence[int]
    ) -> ir.Value:
        """Return the attention's result, which is packed if its queries are.

        `packed` tells that of the queries, keys and values. A mask that does nothing but hide the
        tokens that do not count is left out, since the kernel is far faster without one.
        """
        operands, is_plain = attention.operands, self._is_plain(attention.bias)
        is_dense = self._is_dense(packed=packed[1])
        at_once = self._once(("at once", is_plain, is_dense), "And", is_plain, is_dense)
        indices = self._indices if packed[1] else None
        coordinates, bounds = self._coordinates, self._row_bounds

        def declared(value: ir.Value) -> ir.Value:
            value.type, value.shape = ir.TensorType(_FLOAT), ir.Shape([None, None, widths[2]])
            return value

        def whole(build: Builder) -> ir.Value:
            return declared(attention.again(build, *operands))

        def by_row(build: Builder) -> ir.Value:
            keys = operands[1:]
            if not packed[1]:
                keys = [build("GatherND", value, coordinates) for value in keys]
            return declared(_by_row(attention, build, [operands[0], *keys], packed[0], bounds))

        def masked(build: Builder) -> ir.Value:
            padded = [
                build("Gather", build("Reshape", value, [-1, width]), indices)
                if is_packed
                else value
                for value, width, is_packed in zip(operands, widths, packed, strict=True)
            ]
            result = attention.again(build, *padded, masked=True)
            return declared(build("GatherND", result, coordinates) if packed[0] else result)

        def otherwise(build: Builder) -> ir.Value:
            branches = build.branch(UNMASKED_BRANCH, by_row), build.branch(MASKED_BRANCH, masked)
            return declared(build("If", is_plain, then_branch=branches[0], else_branch=branches[1]))

        edit, node = self._build.edit, attention.node
        here = Builder(edit, node)
        branches = here.branch(UNMASKED_BRANCH, whole), here.branch(MASKED_BRANCH, otherwise)
        choice = edit.add(node, "If", [at_once], then_branch=branches[0], else_branch=branches[1])
        edit.lineage.added(choice, node)
        return choice.outputs[0]

    @cached_property
    def _coordinates(self) -> ir.Value:
        """The row and the position of each token that counts, laid out as packed tokens are."""
        build = self._build
        as_given = build("Concat", self._shape, [2], axis=0)
        return build("Reshape", self._places, build("Where", self._is_full, as_given, [1, -1, 2]))

    @cached_property
    def _indices(self) -> ir.Value:
        """Each position's index among the packed tokens, or that of another in its row.

        One of another row would spread that row's NaN, even at a weight of 0.
        """
        build = self._build
        in_row = build("Max", build("Sub", build("CumSum", self._ones, 1), 1), 0)
        return build("Add", self._row_bounds[0], in_row)

    @cached_property
    def _row_bounds(self) -> tuple[ir.Value, ir.Value]:
        """Where each row starts and ends among the packed tokens, as [batch, 1]."""
        build = self._build
        counts = build.reduce("ReduceSum", self._ones, 1, keepdims=1)
        ends = build("CumSum", counts, 0)
        return build("Sub", ends, counts), ends

    def _is_dense(self, *, packed: bool) -> ir.Value:
        """Whether each row of the keys holds only its own tokens, and only those that count."""
        if packed and "dense" not in self._made:
            is_single = self._build("Equal", self._build("Gather", self._shape, 0), 1)
            self._made["dense"] = self._either(self._is_full, is_single)
        return self._made["dense"] if packed else self._is_full

    def _is_plain(self, bias: ir.Value) -> ir.Value:
        """Whether the bias is 0 for every token that counts."""
        build, bias = self._build, unexpanded(bias, self._build.edit)
        if bias not in self._made:
            depth = build("Neg", build.reduce("ReduceMin", bias, 1, 2))
            sizes = build("Where", self._kept, build("Max", self._highest[bias], depth), 0.0)
            self._made[bias] = build("Equal", build.reduce("ReduceMax", sizes, 0, 1), 0.0)
        return self._made[bias]

    def _either(self, one: ir.Value, other: ir.Value) -> ir.Value:
        return self._build("Or", one, other)

    def _once(self, key: object, op_type: str, *inputs: ir.Value) -> ir.Value:
        if key not in self._made:
            self._made[key] = self._build(op_type, *inputs)
        return self._made[key]


def _tokens_second(axis: int, rank: int) -> list[int]:
    """Return the order that swaps the tokens' axis with the second, and so undoes itself."""
    order = list(range(rank))
    order[1], order[axis] = axis, 1
    return order


def _by_row(
    attention: MaskedAttention,
    build: Builder,
    operands: Sequence[ir.Value],
    packs_queries: bool,
    bounds: tuple[ir.Value, ir.Value],
) -> ir.Value:
    """Return the attention of each row to its own packed keys, which needs no mask."""
    fresh, results = build.edit.fresh_name, ir.SequenceType(ir.TensorType(_FLOAT))
    row, goes_on = ir.val(fresh("row"), _INT64, []), ir.val(fresh("goes_on"), _BOOL, [])
    so_far = ir.Value(name=fresh("rows"), type=results)

    def step(inner: Builder) -> list[ir.Value]:
        start, end = (inner("Gather", bound, row) for bound in bounds)
        own = [inner("Slice", value, start, end, [1]) for value in operands[not packs_queries :]]
        if not packs_queries:
            own.insert(0, inner("Gather", operands[0], inner.unsqueeze(row, 0)))
        outputs = [
            inner("Identity", goes_on),
            inner("SequenceInsert", so_far, attention.again(inner, *own)),
        ]
        outputs[0].type, outputs[0].shape, outputs[1].type = goes_on.type, goes_on.shape, results
        return outputs

    body = build.body(UNMASKED_BRANCH, [row, goes_on, so_far], step)
    rows = build("Loop", build("Size", bounds[0]), True, build("SequenceEmpty"), body=body)
    return build("ConcatFromSequence", rows, axis=int(packs_queries))
