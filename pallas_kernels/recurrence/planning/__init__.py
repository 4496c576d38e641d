"""What the planner works with: a kernel's stages, its sizes, and the ways to tile it."""
