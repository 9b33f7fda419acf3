"""Row-wise kernels: from a body that reads like its formula, to code for every layout."""
