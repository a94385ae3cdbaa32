"""Sound, which FFmpeg decodes: its frames, the lengths that files state, and the samples of a port."""
