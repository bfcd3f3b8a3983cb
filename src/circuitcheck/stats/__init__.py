"""From per-prompt arrays to intervals and verdicts."""
