"""`timeline`: `recorder` listens, `ledger` replays the allocator's history, and `kinds` sorts it."""
