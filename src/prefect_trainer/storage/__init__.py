"""What a job leaves on disks: its record, which says what has happened, and its workspace, which holds its files.

Nothing outside this package asks which kind a workspace is.
"""
