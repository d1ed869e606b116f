"""Compares an analytic gradient with finite differences. Nothing here knows of TVM."""
