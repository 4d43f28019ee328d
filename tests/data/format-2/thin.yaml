params: {T: 1}
io_data_type: BFLOAT16
tensors:
  x: {dim: [T, 64]}
  scale: {dim: [1, 64]}
  w: {dim: [64, 32], layout: column_major}
  eps: {value: 1.0e-5}
nodes:
  - {tag: RMS_NORM, forward_phase: INFERENCE, inputs: {X: x, SCALE: scale, EPSILON: eps}, outputs: {Y: h}}
  - {tag: MATMUL, inputs: {A: h, B: w}, outputs: {C: y}}
outputs: [y]
