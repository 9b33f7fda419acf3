"""How machine code is called: plans, their walker, the pool of threads, and the entry."""
