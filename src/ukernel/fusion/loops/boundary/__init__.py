"""Where Python and native code meet: inputs, entry, results, calls back, and side exits."""
