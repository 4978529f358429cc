"""What the parent and its workers both use: the shared rows, and the messages between them."""
