"""The command's language task: a small GPT that predicts the next character of a text."""
