"""`uk.dispatch`, which gives an ordinary function a table of implementations."""
