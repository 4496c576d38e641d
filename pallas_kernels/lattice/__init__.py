"""Parts for kernels that read logits and run a recursion along a lattice of labels."""
