"""The machine: its memory, its devices and its files."""
