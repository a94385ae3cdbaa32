"""Where items run: one machine, several devices, or a cluster."""
