"""Small tools that know nothing of graphs: argument checks, dtypes, settings and files."""
