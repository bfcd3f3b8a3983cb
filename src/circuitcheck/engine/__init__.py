"""Per-prompt values from a model. Only this room imports torch; docs/architecture.md walks through it."""
