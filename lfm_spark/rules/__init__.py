"""Business rules on recommendation lists. `base` has the interface, and `registry` lists the rules."""
