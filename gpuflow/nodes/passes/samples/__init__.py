"""Follows the samples of a batch through a pipeline, to refuse mixing and to tell which has failed."""
