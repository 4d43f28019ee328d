name: fp8
io_data_type: BFLOAT16
tensors:
  x: {dim: [8, 256]}
  w: {dim: [256, 64], data_type: FP8_E4M3}
nodes:
  - {tag: MATMUL, inputs: {A: x, B: w}, outputs: {C: y}}
outputs: [y]
