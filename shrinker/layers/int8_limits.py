"""The ranges within which integer kernels compute correctly."""

# CPUs without VNNI add two products in 16 bits. 2 * 255 * 64 fits there, and 2 * 255 * 127 does not.
WEIGHT_LIMIT = 64
ACTIVATION_LIMIT = 255
# A kernel adds the bias and all the products in 32 bits, so the bias may take only half of that range.
BIAS_LIMIT = 2**30
# Values that are all zero fit any scale. It must be a small one, because the bias is rounded in units of it.
SMALLEST_RANGE = 1e-8
