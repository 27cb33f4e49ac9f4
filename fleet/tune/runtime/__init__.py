"""Running a sweep: packaging it, driving its engine on a node, and running its trials."""
