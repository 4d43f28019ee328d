# FLOAT attention, which cuDNN cannot run.
io_data_type: FLOAT
tensors:
  q: {dim: [8, 12, 512, 64]}
  k: {dim: [8, 12, 512, 64]}
  v: {dim: [8, 12, 512, 64]}
nodes:
  - {tag: SDPA, attn_scale_value: 0.125, inputs: {Q: q, K: k, V: v}, outputs: {O: o}}
outputs: [o]
