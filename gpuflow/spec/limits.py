"""How large a pipeline may be. Each is far above real use, and keeps a bad file from hanging a machine."""

FILE_BYTES = 8 * 2**20
#: Counted as lines and commas, which needs no parsing.
VALUES = 500_000
NESTING = 64
#: Values that aliases repeat, in all.
ALIASED_VALUES = 1_000_000
#: After ``for`` is unrolled, counting those that ``when`` leaves out.
NODES = 50_000
TOO_MANY_NODES = f"a pipeline is limited to {NODES:,} nodes after unrolling; 'repeat' loops without unrolling"
EXPRESSION_CHARACTERS = 2_000
EXPRESSION_DEPTH = 100
INTEGER_BITS = 128
AXES = 16
BUFFER_BYTES = 2**48
