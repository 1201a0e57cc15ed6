"""The GPU side of the run time: the driver, devices, and plans for the launcher."""
