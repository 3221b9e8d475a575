"""Running object code: loading it, planning its memory, and the thread pool."""
