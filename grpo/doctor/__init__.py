"""The checks of `grpo doctor`, which prove a machine by using it."""
