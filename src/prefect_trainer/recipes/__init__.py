"""Training programs that come with the library, and use it as any job does."""
