"""Native baselines per framework: stock (as in its tutorials) and tuned (with every speed option enabled)."""
