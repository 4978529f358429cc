"""Code that runs in the parent, to start, feed and supervise local workers."""
