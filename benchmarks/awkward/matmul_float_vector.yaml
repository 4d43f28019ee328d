# A FLOAT vector times a row-major matrix.
io_data_type: FLOAT
tensors:
  a: {dim: [1, 4096]}
  b: {dim: [4096, 4096]}
nodes:
  - {tag: MATMUL, inputs: {A: a, B: b}, outputs: {C: c}}
outputs: [c]
