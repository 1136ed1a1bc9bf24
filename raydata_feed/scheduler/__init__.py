"""The scheduler, which runs in the driver or in a service and decides what each task does."""
