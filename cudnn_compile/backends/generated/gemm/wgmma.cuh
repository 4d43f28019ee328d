struct Atom {
  static constexpr int SUMS = $sums;
  static INLINE void multiply(float (&sums)[SUMS], $a_parameter, u64 b, int accumulate) {
    asm volatile("{.reg .pred keep;\nsetp.ne.b32 keep, $keep, 0;\n$instruction $operands;}"
                 : $outputs
                 : $inputs);
  }
};
