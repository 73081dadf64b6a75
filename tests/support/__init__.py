"""What the tests of the binary share: processes, checkpoints, stubs and references."""
