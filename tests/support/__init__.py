"""What the tests share: a fake CUDA driver, operands, and packs to damage."""
