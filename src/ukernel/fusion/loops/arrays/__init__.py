"""Array statements: views and stores, the table's steps, other functions, and their inner loops."""
