"""Paragraphs on chest X-rays, and Fei's two claims there and on Flickr8k."""
