"""What a nest does, counted from its loops: operations, loads, footprints and threads. No count is a time."""
