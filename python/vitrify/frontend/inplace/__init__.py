"""`vitrify.compile`, which compiles in place the modules inside any object."""
