"""Plain values that every other room shares: parts, circuits, interventions, prompts and measurements."""
