"""Captioning folders of files: finding the images, keeping what is done, and writing the results."""
