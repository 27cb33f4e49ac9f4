"""The autoscaler, which starts nodes for waiting gangs and stops idle ones, and the providers that it asks."""
