"""What every kernel's source is made of: index expressions, values, and the code of one thread's tile."""
