"""A fused function that is configured: traced once without data, and run as one plan."""
