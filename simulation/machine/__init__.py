"""What stands in for the computers: the scheduler, the clocks, the disk and the processes."""
