"""int8, int4 and int2: a scheme for each layer, with float tensors between most of them."""
