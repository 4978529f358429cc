"""The PlugRL codec and message rules, free of I/O. Client and server both use them."""
