"""`tw.accelerate`, which switches Tilewright on for an object that stays the same."""
