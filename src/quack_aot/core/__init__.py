"""What the generator and the run time share. Nothing here imports torch or the launcher."""
