"""The calling side of the coordinator: the link, the job's session, handles and snapshots."""
