"""How weights are rounded and channels are scaled: arrays in and arrays out, with no graph."""
