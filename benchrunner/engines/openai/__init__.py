"""Any server that speaks OpenAI's completions API."""
