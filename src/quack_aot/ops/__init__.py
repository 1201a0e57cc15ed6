"""The public ops: checking a call, planning it, and running it."""
