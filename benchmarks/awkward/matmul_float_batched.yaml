# Many FLOAT products with short sums.
io_data_type: FLOAT
tensors:
  a: {dim: [64, 256, 64]}
  b: {dim: [64, 64, 256]}
nodes:
  - {tag: MATMUL, inputs: {A: a, B: b}, outputs: {C: c}}
outputs: [c]
