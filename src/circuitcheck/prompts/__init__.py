"""Reading, expanding and tokenising prompts."""
