"""From a function to loop nests: the ordered passes, fusion, and the plan of memory."""
