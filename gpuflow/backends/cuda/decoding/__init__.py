"""Images and video, decoded and fitted on a GPU."""
