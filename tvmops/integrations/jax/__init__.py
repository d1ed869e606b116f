"""JAX's arrays, transformations and compiler."""
