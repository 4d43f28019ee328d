# GPT-2's last product, whose rows have an odd length.
io_data_type: BFLOAT16
tensors:
  a: {dim: [2048, 768]}
  b: {dim: [768, 50257], layout: column_major}
nodes:
  - {tag: MATMUL, inputs: {A: a, B: b}, outputs: {C: c}}
outputs: [c]
