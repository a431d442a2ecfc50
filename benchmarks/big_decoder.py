"""A language model of 2.5 GB with random weights: Llama's layers, as the GenAI builder has them."""

import numpy as np
import onnx

from benchmarks.decoders import PAST, PRESENT

VOCABULARY, WIDTH, HIDDEN, LAYERS = 32_000, 2048, 5632, 11
HEADS, KV_HEADS, HEAD = 32, 4, 64


def write(path):
    shapes = {"table": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)}
    text = """sums = ReduceSum<keepdims = 0>(attention_mask, axes)  less = Sub(sums, one)
        lengths = Cast<to = 6>(less)  shape = Shape(attention_mask)  size = Gather(shape, one)
        total = Cast<to = 6>(size)  h0 = Gather(table, input_ids)"""
    for i in range(LAYERS):
        shapes |= {f"wqkv{i}": (WIDTH, WIDTH + 2 * KV_HEADS * HEAD), f"wo{i}": (WIDTH, WIDTH)}
        shapes |= {f"wg{i}": (WIDTH, HIDDEN), f"wu{i}": (WIDTH, HIDDEN), f"wd{i}": (HIDDEN, WIDTH)}
        text += f"""
            n{i} = SimplifiedLayerNormalization(h{i}, gain)  qkv{i} = MatMul(n{i}, wqkv{i})
            a{i}, "{PRESENT}.{i}.key", "{PRESENT}.{i}.value" = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}>
                (qkv{i}, "", "", "{PAST}.{i}.key", "{PAST}.{i}.value", lengths, total)
            o{i} = MatMul(a{i}, wo{i})  r{i} = Add(h{i}, o{i})
            m{i} = SimplifiedLayerNormalization(r{i}, gain)
            g{i} = MatMul(m{i}, wg{i})  s{i} = Sigmoid(g{i})  t{i} = Mul(g{i}, s{i})
            u{i} = MatMul(m{i}, wu{i})  p{i} = Mul(t{i}, u{i})  d{i} = MatMul(p{i}, wd{i})
            h{i + 1} = Add(r{i}, d{i})"""
    text += f" last = SimplifiedLayerNormalization(h{LAYERS}, gain)  logits = MatMul(last, head)"

    def cache(tense, length):
        slots = (f"{tense}.{i}.{part}" for i in range(LAYERS) for part in ("key", "value"))
        return ", ".join(f'float[batch,{KV_HEADS},{length},{HEAD}] "{slot}"' for slot in slots)

    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        big (int64[batch,new] input_ids, int64[batch,all] attention_mask, {cache(PAST, "past")})
            => (float[batch,new,{VOCABULARY}] logits, {cache(PRESENT, "all")})
        <int64 one = {{1}}, int64[1] axes = {{1}}> {{ {text} }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(WIDTH, "f"), "gain"))
    rng, sidecar_path = np.random.default_rng(0), path.with_name(f"{path.name}.data")
    with sidecar_path.open("wb") as sidecar:
        for name, shape in shapes.items():
            values = rng.random(shape, np.float32) - 0.5
            values *= 3.5 if name == "table" else 2.5 / np.sqrt(shape[0])
            weight = model.graph.initializer.add(
                name=name, data_type=1, dims=shape, data_location=1
            )
            place = {
                "location": sidecar_path.name,
                "offset": sidecar.tell(),
                "length": values.nbytes,
            }
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            sidecar.write(values.data)
    path.write_bytes(model.SerializeToString())
