"""The operators on a linear head, for a DTensor matrix that is sharded by class."""
