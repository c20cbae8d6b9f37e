"""Gates on an audit, which holds an engine to a teacher-forced reference."""
