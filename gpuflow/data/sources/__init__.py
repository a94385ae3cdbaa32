"""Where items come from: files, their rows, the frames of clips, and stdin."""
