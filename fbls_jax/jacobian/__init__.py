"""The losses' derivatives, factored at the latent. Imports from `weightings` at most."""
