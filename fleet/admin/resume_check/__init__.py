"""`fleet check-resume`: runs a job undisturbed and with kills, and compares the two. It starts in `check`."""
