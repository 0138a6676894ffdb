"""The mechanisms that every other package builds on."""
