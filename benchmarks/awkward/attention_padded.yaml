# BERT's attention, with a bias that hides each sequence's padding.
io_data_type: BFLOAT16
tensors:
  q: {dim: [32, 12, 384, 64], stride: [294912, 64, 768, 1]}
  k: {dim: [32, 12, 384, 64], stride: [294912, 64, 768, 1]}
  v: {dim: [32, 12, 384, 64], stride: [294912, 64, 768, 1]}
  o: {dim: [32, 12, 384, 64], stride: [294912, 64, 768, 1]}
  mask: {dim: [32, 1, 1, 384]}
nodes:
  - {tag: SDPA, attn_scale_value: 0.125, inputs: {Q: q, K: k, V: v, Bias: mask}, outputs: {O: o}}
outputs: [o]
