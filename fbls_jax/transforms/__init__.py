"""Chain elements, the update rule and the step that owns them."""
