"""Reading, writing and hashing files, and keeping secrets out of them."""
