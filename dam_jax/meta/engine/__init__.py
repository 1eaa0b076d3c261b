"""The fast path: trace the losses, plan the steps, run them, and batch the tasks. Start at `pipeline`."""
