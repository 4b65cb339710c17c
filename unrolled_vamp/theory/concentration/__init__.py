"""How far a run at a finite N strays from state evolution."""
