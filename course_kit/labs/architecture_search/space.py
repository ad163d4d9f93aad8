"""The subnets that the checkpoint `supernet` was trained for."""

SPACE = [
    [4, 8, 12, 16],
    [0, 4, 8, 12, 16],
    [0, 4, 8, 12, 16],
    [8, 16, 24, 32],
    [0, 8, 16, 24, 32],
    [0, 8, 16, 24, 32],
    [16, 32, 48, 64],
    [0, 16, 32, 48, 64],
    [0, 16, 32, 48, 64],
]
"""The choices for each block's inner width. 0 leaves the block out, which the first of a stage does not allow."""
