"""The subnets that the checkpoint `supernet` was trained for."""

SPACE = [[quarters * full // 4 for quarters in range(block == 0, 5)] for full in (16, 32, 64) for block in range(3)]
"""The choices for each block's inner width. 0 leaves the block out."""
