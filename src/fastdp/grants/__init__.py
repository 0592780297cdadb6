"""What a container gets besides its devices' own nodes, and the files on the host behind that."""
