"""A run's algorithms and callbacks: listing them, planning their order, calling them and checking what they do."""
