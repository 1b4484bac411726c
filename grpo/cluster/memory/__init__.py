"""The memory model: what a run needs on each device, and the settings that make it fit."""
