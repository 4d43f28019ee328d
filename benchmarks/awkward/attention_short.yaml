# A vision transformer's attention over 197 tokens.
io_data_type: BFLOAT16
tensors:
  q: {dim: [64, 12, 197, 64], stride: [151296, 64, 768, 1]}
  k: {dim: [64, 12, 197, 64], stride: [151296, 64, 768, 1]}
  v: {dim: [64, 12, 197, 64], stride: [151296, 64, 768, 1]}
  o: {dim: [64, 12, 197, 64], stride: [151296, 64, 768, 1]}
nodes:
  - {tag: SDPA, attn_scale_value: 0.125, inputs: {Q: q, K: k, V: v}, outputs: {O: o}}
outputs: [o]
