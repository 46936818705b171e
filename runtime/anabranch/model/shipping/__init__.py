"""How functions, classes and resources get to another process."""
