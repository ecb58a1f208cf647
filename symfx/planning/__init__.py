"""From a finished graph to something that runs: the passes that need shapes, and their plans."""
