"""Files, paths, text, the terminal and users' own code: what knows nothing of learning."""
