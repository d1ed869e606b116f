"""Rules that turn loop nests into code. They look at structure, and never at an operator's name."""
