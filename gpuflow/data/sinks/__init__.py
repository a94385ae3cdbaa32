"""Where results go: folders, single files, JSON lines, clips, and stdout."""
