"""Writers of metrics, by framework."""
