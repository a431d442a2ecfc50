"""float16 and bfloat16: find what must stay in float32, then convert the rest with few Casts."""
