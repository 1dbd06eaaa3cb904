"""Where rows live, and passes over them: memory, streams, devices and processes."""
