"""Turn a plan and its rounded weights into nodes."""
