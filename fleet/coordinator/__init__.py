"""The one authority: a thin loop around the core, and the threads that carry out what it decides."""
