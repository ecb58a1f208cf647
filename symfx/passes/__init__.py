"""The compiler's transformations from graph to graph. `pipeline.py` gives their order."""
