"""Static QDQ, or full integer: a Q and a DQ around every node, as an NPU needs them."""
