"""The CPU's back end: from the statement IR to LLVM's text, with explicit vectors."""
