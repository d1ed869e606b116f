"""The tile skeleton that products and chains share: operands, panels, fragments and units."""
