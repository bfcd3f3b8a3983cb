"""What one short text shows of a model: its anatomy, which run may serve it, and how much it rounds."""
