"""Jobs of the command line. The modules here serve every process, and each folder serves one."""
