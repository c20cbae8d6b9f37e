"""The parts of a run: its manifest, the records that it keeps, the loop over examples, and grading."""
