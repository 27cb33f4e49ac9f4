"""What is served over HTTP to people: the dashboard, and Flower."""
