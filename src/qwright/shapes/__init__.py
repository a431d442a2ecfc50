"""The type and shape of every value, in terms of the inputs' symbols."""

from qwright.shapes.annotate import annotate
from qwright.shapes.converting import with_opset
from qwright.shapes.fixing import fix_dims
from qwright.shapes.queries import Shapes

__all__ = ["Shapes", "annotate", "fix_dims", "with_opset"]
