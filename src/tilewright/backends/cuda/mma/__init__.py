"""Matrix instructions: one interface, a file for each instruction, and the pass that chooses among them."""
