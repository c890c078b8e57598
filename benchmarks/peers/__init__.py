"""What the peers run. These scripts are started by path, in the peers' environment."""
