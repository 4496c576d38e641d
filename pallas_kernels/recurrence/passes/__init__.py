"""From one row's program to the programs of a forward and a backward kernel. One file a pass."""
