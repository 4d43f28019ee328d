"""The limits on a graph file. Each is far above real use, and is checked before the work that it bounds."""

FILE_BYTES = 64 * 2**20
NESTING = 32
VALUES = 5_000_000
ALIASED_VALUES = 2_000_000
CHARACTERS_A_VALUE = 32  # long text counts as several values
NODES = 100_000
BLOCK_NESTING = 16
EXPANDED_VALUES = 2_000_000  # the keys and values of all the copies of blocks
NAME_LENGTH = 256
GRAPH_NAME_BYTES = 200
EXPRESSION_LENGTH = 1_000
RANK = 8
ELEMENTS = 2**60
RANGES = 6
RANGE_BOUND = 2**31 - 1  # kernels take a parameter as an int
SWEEP_POINTS = 100_000
SWEEP_NODES = 2_000_000
