"""Picture and sound files. Import a module where it is used: each needs a library of its own."""
