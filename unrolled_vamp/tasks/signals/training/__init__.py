"""Learning a prior for a user's signals: the candidate models, their fits and the choice."""
