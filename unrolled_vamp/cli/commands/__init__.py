"""The commands, each of which is a function whose arguments are its options."""
