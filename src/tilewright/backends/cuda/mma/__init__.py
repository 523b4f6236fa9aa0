"""Matrix instructions: choosing wgmma or mma.sync, and emitting them."""
