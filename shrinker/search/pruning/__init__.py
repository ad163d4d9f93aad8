"""The strategy for networks that can be trained: rounds of cutting, distilling and quantizing."""
