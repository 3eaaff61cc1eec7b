"""`wrap`: restarting and resuming someone else's job."""
