"""What the model is asked and how its reply is scored: from a task's definition to its prompts and scores."""
