"""The built-in operators: what each means, what it accepts, and its reference."""
