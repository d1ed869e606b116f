"""Array libraries other than NumPy. The runtime knows them only through `runtime/libraries.py`."""
