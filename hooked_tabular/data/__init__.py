"""Tables, files, and their encoding into what a network sees."""
