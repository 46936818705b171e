"""Values as canonical bytes, and what can be done to them without loading a class."""
