"""int8 layers among float ones, with a scheme for each."""
