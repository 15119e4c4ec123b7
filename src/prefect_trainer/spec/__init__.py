"""What users write and get back: jobs, runtimes, backend settings, results and errors."""
