"""Each operator's table of implementations: how it is filled, and how one is chosen from it."""
