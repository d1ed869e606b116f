"""The cross-entropy of a linear layer, worked out in chunks of rows."""
