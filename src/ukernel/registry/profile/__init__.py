"""The tuning profile: measurements of implementations, and the file that keeps them."""
