"""Turns declarations into modules. Only `trace`, `codegen` and what they import load TVM."""
