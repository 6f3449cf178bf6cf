"""The readers of annotation formats. Each turns an `AnnotationFile` into rows."""
