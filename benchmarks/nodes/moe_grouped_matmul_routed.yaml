# The second projection of Qwen3-30B-A3B's experts, on 32,768 rows that are already sorted by expert.
io_data_type: BFLOAT16
tensors:
  x: {dim: [1, 32768, 768]}
  w: {dim: [128, 768, 2048], layout: column_major}
  offsets: {dim: [128, 1, 1]}
nodes:
  - tag: MOE_GROUPED_MATMUL
    mode: NONE
    inputs: {Token: x, Weight: w, FirstTokenOffset: offsets}
    outputs: {Output: y}
outputs: [y]
