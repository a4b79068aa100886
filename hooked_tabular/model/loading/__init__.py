"""Model names, downloads and checkpoint files."""
