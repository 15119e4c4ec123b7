"""Watching an attempt, on any engine.

`monitor`, `account`, `diagnosis` and `retries` decide, and touch nothing. `follower` feeds the monitor what `reader`
brings, and carries out its actions through the engine and the `journal`.
"""
