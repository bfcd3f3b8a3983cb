"""What users call. Each function turns prompts and interventions into a job, and its result into a measurement."""
