"""Paragraphs on chest X-rays: the sentence method, IMAP, their controls, and the findings that they name."""
