"""`fleet doctor` and `fleet support-bundle`: what is wrong with a fleet, and how to mend it."""
