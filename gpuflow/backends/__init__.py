"""Back ends carry a plan out."""
