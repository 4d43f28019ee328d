# yaml-language-server: $schema=../../schemas/graph.schema.json
# A stack of Llama-style MLP blocks, written once. `--set LAYERS=32` makes it deeper.
params: {T: 8, H: 4096, I: 14336, LAYERS: 4}
io_data_type: BFLOAT16
tensors:
  embedded: {dim: [1, T, H]}
  eps: {value: 1e-5}  # one for all the layers
blocks:
  mlp:
    inputs: [x]
    outputs: [y]
    tensors:  # each layer has its own: layers.0.scale, layers.1.scale and so on
      scale: {dim: [1, 1, H]}
      w_gate: {dim: [1, H, I], layout: column_major}
      w_up: {dim: [1, H, I], layout: column_major}
      w_down: {dim: [1, I, H], layout: column_major}
    nodes:
      - {tag: RMS_NORM, forward_phase: INFERENCE, inputs: {X: x, SCALE: scale, EPSILON: eps}, outputs: {Y: h}}
      - {tag: MATMUL, inputs: {A: h, B: w_gate}, outputs: {C: gate}}
      - {tag: MATMUL, inputs: {A: h, B: w_up}, outputs: {C: up}}
      - {tag: POINTWISE, mode: SWISH_FWD, inputs: {IN_0: gate}, outputs: {OUT_0: act}}
      - {tag: POINTWISE, mode: MUL, inputs: {IN_0: act, IN_1: up}, outputs: {OUT_0: gated}}
      - {tag: MATMUL, inputs: {A: gated, B: w_down}, outputs: {C: down}}
      - {tag: POINTWISE, mode: ADD, inputs: {IN_0: down, IN_1: x}, outputs: {OUT_0: y}}
nodes:
  - {block: mlp, name: layers, repeat: LAYERS, carry: {y: x}, inputs: {x: embedded}, outputs: {y: hidden}}
outputs: [hidden]
