"""The code of the warpgroup schedule, in which a thread keeps its part of the product's result."""
