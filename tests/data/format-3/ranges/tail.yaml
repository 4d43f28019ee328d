params: {B: 2, T: 64}
ranges: {B: [1, 4], T: [17, 200]}
requires: [B * T <= 512]
io_data_type: BFLOAT16
tensors:
  x: {dim: [B, T, 256]}
  w: {dim: [256, 256], layout: column_major, weight: true}
nodes:
  - {tag: MATMUL, inputs: {A: x, B: w}, outputs: {C: y}}
  - {tag: SLICE, slices: [[0, B], [T - 1, T], [0, 256]], inputs: {X: x}, outputs: {Y: last}}
  - {tag: POINTWISE, mode: NEG, inputs: {IN_0: last}, outputs: {OUT_0: z}}
outputs: [y, z]
