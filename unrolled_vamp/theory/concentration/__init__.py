"""How far a run at a finite N deviates from state evolution."""
