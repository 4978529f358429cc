"""The rules that turn results into transitions and episodes. Nothing here does any I/O."""
