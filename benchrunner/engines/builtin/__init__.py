"""`--engine transformers`: transformers' own model code, split over ranks from outside."""
