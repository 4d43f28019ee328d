// The inline PTX of the TF32 tensor cores, which ignore the last 13 bits of each operand.

// sum += a (16x8) times b (8x8), across a warp. Lane 4g + t has terms t and t + 4 of a's rows g and g + 8, and of b's column g.
INLINE void mma_tf32(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
