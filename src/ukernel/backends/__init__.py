"""The built-in backends. They register through entry points, as any other backend does."""
