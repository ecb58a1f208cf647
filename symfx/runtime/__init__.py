"""Running a compiled graph: a plan for each set of shapes, on one process or on many."""
