"""The ops on rows: norms, softmax and cross-entropy."""
