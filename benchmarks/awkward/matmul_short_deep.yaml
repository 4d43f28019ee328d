# BERT's down projection, for one sequence of 128 tokens.
io_data_type: BFLOAT16
tensors:
  a: {dim: [128, 3072]}
  b: {dim: [3072, 768], layout: column_major}
  bias: {dim: [768]}
nodes:
  - {tag: MATMUL, inputs: {A: a, B: b}, outputs: {C: sums}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: sums, IN_1: bias}, outputs: {OUT_0: c}}
outputs: [c]
