// The start of a run's buffer. Each counter has a line of L2 to itself, so blocks that are far ahead poll other lines
// than those whose turn is next.
struct Counter { u32 count, padding[31]; };
struct Control {
  u32 lead, padding[31];  // how many tickets ahead of its own a block prefetches weights
  Counter claimed;        // tickets
  Counter finished[$phases];
};
static_assert(sizeof(Control) <= $control_bytes);
