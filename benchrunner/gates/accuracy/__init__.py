"""Gates on scores: thresholds, margins and references, with their confidence bounds."""
