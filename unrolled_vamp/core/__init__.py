"""What every part shares: messages, tunable values, the type registry and argument checks."""
