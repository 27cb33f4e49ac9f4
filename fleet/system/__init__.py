"""This process's surroundings: settings, files, logging and the operating system."""
